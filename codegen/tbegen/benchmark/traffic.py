"""The bytes that a case's tables hold, and those that its step must move."""

import math

import torch

from tbegen.benchmark.batches import Ids
from tbegen.benchmark.checkout import Setup
from tbegen.benchmark.contenders import states_of


def table_bytes(setup: Setup) -> int:
    pairs = zip(setup.tables, _row_bytes(setup), strict=True)
    return sum(table.rows * sum(sizes) for table, sizes in pairs)


def distinct_rows(ids: Ids, tables: int) -> list[int]:
    return [len(own.indices.unique()) for own in ids.by_table(tables)]


def floors(
    setup: Setup, distinct: list[int], ids: Ids, grad: torch.Tensor, bandwidth: float
) -> dict[str, float]:
    """The ms to move each distinct row and its state once, with ids, outputs and gradients."""
    sizes = _row_bytes(setup)
    rows = sum(count * row for count, (row, _) in zip(distinct, sizes, strict=True))
    state = sum(count * state for count, (_, state) in zip(distinct, sizes, strict=True))
    forward = rows + ids.indices.nbytes + ids.offsets.nbytes + grad.nbytes
    step = forward + state + grad.nbytes
    return {"forward": 1e3 * forward / bandwidth, "step": 1e3 * step / bandwidth}


def _row_bytes(setup: Setup) -> list[tuple[int, int]]:
    """The size of a row, and of its state, in each table."""
    states = states_of(setup).values()
    return [
        (
            table.dim * setup.dtype.itemsize,
            sum(math.prod(state.shape(1, table.dim)) * state.dtype.itemsize for state in states),
        )
        for table in setup.tables
    ]
