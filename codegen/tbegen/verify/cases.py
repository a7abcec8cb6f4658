"""The inputs of a verification.

Gradients and per-sample weights are small whole numbers times a power of two. Their sums are then
exact in float32 in any order, so that one dropped duplicate among thousands stands out.
"""

import contextlib
from collections.abc import Sequence

import attrs
import torch

from tbegen.engine import Batch
from tbegen.spec import Optimizer, Signature, Table
from tbegen.spec.optimizer import hyperparameters, options

_ROWS = 48
_BAGS = 22
_HOT_ROW = 7
_HOT_OCCURRENCES = 3000
_HOT_ELEMENTS = 2**21
_GRADIENT_LEVELS = 2**9
_SMALLEST_FLOAT16 = 2.0**-24


@attrs.frozen
class Case:
    name: str
    steps: int = 3
    steps_before: int = 0
    gradient_scale: float = 1.0
    lookups: int = 1
    index_dtype: torch.dtype = torch.int64
    hot_row: bool = False
    weighted: bool = False
    variable_batch: bool = False
    zeros: bool = False
    frozen_steps: int = 0
    """For how many steps the first table is frozen, before it trains like the others."""
    other_hyperparameters: bool = False


_CASES = (
    Case("plain", steps=8),
    Case("tiny gradients", gradient_scale=2.0**-26),
    Case("heavy duplicates", steps=2, hot_row=True),
    Case("two lookups, int32", steps=2, lookups=2, index_dtype=torch.int32),
    Case("per-sample weights", weighted=True),
    Case("variable batch", steps=2, variable_batch=True, weighted=True),
    Case("zeros and an empty step", zeros=True),
    Case("late steps", steps=2, steps_before=10_000),
    Case("a table that starts frozen", steps=4, frozen_steps=2),
    Case("other hyperparameters", gradient_scale=2.0**-6, other_hyperparameters=True),
)


def cases_for(signature: Signature) -> list[Case]:
    chosen = list(_CASES)
    if signature.optimizer is None:
        chosen = [
            case
            for case in chosen
            if not (case.steps_before or case.frozen_steps or case.other_hyperparameters)
        ]
    if signature.pooling == "none":
        chosen = [case for case in chosen if not case.weighted]
    if signature.pooling == "max":
        chosen = [
            attrs.evolve(case, weighted=False)
            for case in chosen
            if not case.weighted or case.variable_batch
        ]
    return chosen


def tables_for(widths: Sequence[int]) -> tuple[list[Table], list[int]]:
    """A table of each width and one with padding, and features that share one, out of order."""
    tables = [Table(_ROWS, width, f"width {width}") for width in widths]
    tables.append(Table(_ROWS // 2, widths[0], "padded", padding_idx=3))
    return tables, [0, *reversed(range(len(tables)))]


def with_other_hyperparameters(optimizer: Optimizer) -> Optimizer:
    """Move each float that can move within the signature. Small ones hide terms, so they grow."""
    fields = attrs.fields_dict(type(optimizer))  # type: ignore[arg-type]
    for index, (name, value) in enumerate(hyperparameters(optimizer).items()):
        change = {str(fields[name].alias): 0.9 * value if abs(value) > 0.02 else 0.03 + index / 500}
        with contextlib.suppress(ValueError, TypeError):  # out of range, or a derived field
            moved = attrs.evolve(optimizer, **change)  # type: ignore[misc]
            if options(moved) == options(optimizer):
                optimizer = moved
    return optimizer


def random_weights(case: Case, table: Table) -> torch.Tensor:
    """Rows of many sizes: only the small ones show an error that is small beside a weight."""
    sizes = torch.tensor([1.0, 2.0**-4, 2.0**-10, 0.0 if case.zeros else 2.0**-20])
    return torch.randn(table.rows, table.dim) * sizes[torch.arange(table.rows) % len(sizes), None]


def random_batch(case: Case, features: Sequence[Table], step: int, bad_ids: bool) -> Batch:
    sizes = torch.randint(_BAGS // 2, (len(features), 3)) if case.variable_batch else None
    lengths, ids = [], []
    for feature, table in enumerate(features):
        bags = torch.randint(6, (_BAGS if sizes is None else int(sizes[feature].sum()),))
        if case.zeros and step == 2:
            bags.zero_()
        if case.hot_row:
            bags *= max(2, min(_HOT_OCCURRENCES, _HOT_ELEMENTS // table.dim) // int(bags.sum()))
        margin = 2 if bad_ids else 0
        drawn = torch.randint(-margin, table.rows + margin, (int(bags.sum()),))
        if case.hot_row:
            drawn[torch.rand(len(drawn)) < 0.95] = _HOT_ROW
        lengths.append(bags)
        ids.append(drawn)
    indices = torch.cat(ids)
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)
    return Batch(
        indices.to(case.index_dtype),
        offsets.to(case.index_dtype),
        torch.randint(-3, 8, indices.shape) / 4 if case.weighted else None,
        () if sizes is None else sizes.flatten().tolist(),
    )


def random_gradient(case: Case, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    unit = case.gradient_scale / _GRADIENT_LEVELS
    if dtype == torch.float16:
        unit = max(unit, _SMALLEST_FLOAT16)
    grad = torch.randint(-_GRADIENT_LEVELS, _GRADIENT_LEVELS + 1, tuple(shape)) * unit
    if case.zeros:
        grad[::2] = 0
    return grad.to(dtype)
