"""Checks what callers pass to a module. The kernels check ids and offsets."""

import operator
from collections.abc import Iterable, Sequence

import torch

from tbegen.errors import SpecError
from tbegen.spec import Signature, Table, table
from tbegen.spec.engine import Batch
from tbegen.spec.validation import MAX_FEATURES, limited_list, whole_number


def named_tables(tables: Iterable[Table]) -> tuple[Table, ...]:
    return table.named_tables(tables, Table)


def feature_tables(feature_table_map: Iterable[int] | None, tables: int) -> tuple[int, ...]:
    if feature_table_map is None:
        return tuple(range(tables))
    remedy = "split the features between modules"
    given = limited_list("feature_table_map", feature_table_map, MAX_FEATURES, remedy)
    if not given:
        raise SpecError(
            f"feature_table_map is {feature_table_map!r}; list each feature's table, or pass None"
        )
    return tuple(whole_number("a member of feature_table_map", t, 0, tables - 1) for t in given)


def require_supported(signature: Signature) -> None:
    if signature.pooling == "none" and len(signature.dims) > 1:
        raise SpecError(
            f"pooling 'none' needs one width, but the tables have {list(signature.dims)}; use a "
            "module for each width"
        )
    if signature.optimizer is None and signature.dtype is torch.float16:
        raise SpecError(
            "optimizer=None cannot have float16 tables, because torch cannot accumulate sparse "
            "float16 gradients; use torch.bfloat16"
        )


def make_batch(
    indices: torch.Tensor,
    offsets: torch.Tensor,
    per_sample_weights: torch.Tensor | None,
    sizes: Sequence[Sequence[int]] | None,
    features: int,
    device: torch.device,
) -> Batch:
    _require_tensor("indices", indices, device)
    _require_tensor("offsets", offsets, device)
    if per_sample_weights is not None:
        _require_tensor("per_sample_weights", per_sample_weights, device)
        if per_sample_weights.is_floating_point():
            per_sample_weights = per_sample_weights.float()
    flat = () if sizes is None else _flat_sizes(sizes, features)
    return Batch(indices, offsets, per_sample_weights, flat)


def _flat_sizes(sizes: Sequence[Sequence[int]], features: int) -> list[int]:
    try:
        ranks = [len(row) for row in sizes]
        flat = [size for row in sizes for size in row]
        if not torch.compiler.is_compiling():  # where sizes may be symbols
            flat = list(map(operator.index, flat))
    except TypeError:
        ranks, flat = [], []
    if len(ranks) != features or min(ranks) != max(ranks) or not ranks[0]:
        raise ValueError(
            f"batch_size_per_feature_per_rank must hold a list for each of the {features} "
            "features, each with a whole number for every rank"
        )
    return flat


def _require_tensor(name: str, value: object, device: torch.device) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a 1-d tensor")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device} and the tables on {device}; move it there")
    if value.layout != torch.strided:
        raise ValueError(f"{name} has the layout {value.layout}; pass a dense tensor")
