"""Checks the formats, rows and remappings that callers give to `QuantizedEmbedding`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tbegen.errors import SpecError
from tbegen.runtime import memory
from tbegen.spec import Table
from tbegen.spec.row_format import RowFormat, row_format

Formats = str | Iterable[str]
Remappings = Iterable[Tensor | None] | None

PRUNED = -1


def one_each(name: str, values: object, tables: Sequence[Table]) -> list[Any]:
    given = list(values) if isinstance(values, Iterable) and not torch.is_tensor(values) else None
    if given is None or len(given) != len(tables):
        found = f"is a {type(values).__name__}" if given is None else f"has {len(given)} entries"
        raise SpecError(
            f"{name} {found}; pass a list with one for each of the {len(tables)} tables"
        )
    return given


def format_names(formats: Formats, tables: Sequence[Table]) -> list[str]:
    if isinstance(formats, str) or not isinstance(formats, Iterable):
        return [formats] * len(tables)
    return one_each("formats", formats, tables)


def row_formats(formats: Formats, tables: Sequence[Table]) -> list[RowFormat]:
    return list(map(row_format, format_names(formats, tables)))


def remappings(given: Remappings, tables: Sequence[Table]) -> list[Tensor | None]:
    checked = [None] * len(tables) if given is None else one_each("index_remapping", given, tables)
    for table, remapping in zip(tables, checked, strict=True):
        if remapping is not None and not (
            isinstance(remapping, Tensor)
            and remapping.dtype in (torch.int32, torch.int64)
            and remapping.shape == (table.rows,)
        ):
            raise SpecError(
                f"index_remapping of table {table.name!r} is {_described(remapping)}; pass int32 "
                f"or int64 of shape [{table.rows}], with a row or -1 for each id, or None"
            )
    return checked


def require_bytes(data: object, table: Table) -> None:
    if not (isinstance(data, Tensor) and data.dtype == torch.uint8 and data.dim() == 2):
        raise SpecError(
            f"the rows of table {table.name!r} are {_described(data)}; pass uint8 of shape "
            "[rows, bytes], or quantise floats with QuantizedEmbedding.from_float"
        )


def require_floats(weight: object, table: Table) -> None:
    shape = (table.rows, table.dim)
    if not (isinstance(weight, Tensor) and weight.is_floating_point() and weight.shape == shape):
        raise SpecError(
            f"the weight of table {table.name!r} is {_described(weight)}; pass floats of shape "
            f"{list(shape)}"
        )
    if weight.is_meta:
        raise SpecError(f"table {table.name!r} is on the meta device; give it values first")


def require_rows(data: Tensor, table: Table, row_format: RowFormat, remapped: bool) -> None:
    require_bytes(data, table)
    least = row_format.row_bytes(table.dim)
    if data.shape[1] < least or not (remapped or len(data) == table.rows):
        raise SpecError(
            f"the rows of table {table.name!r} have the shape {list(data.shape)}; "
            f"{table.dim} {row_format.name} numbers need [{table.rows}, {least}], or more bytes "
            "as padding, and another number of rows needs an index_remapping"
        )


def stored_remapping(remapping: Tensor | None, table: Table, rows: int) -> Tensor:
    """As kernels take it: int32, and empty if there is none."""
    if remapping is None or not len(remapping):
        return torch.empty(0, dtype=torch.int32)
    rows = min(rows, 2**31)
    if not remapping.is_meta and (int(remapping.min()) < PRUNED or int(remapping.max()) >= rows):
        index = int(((remapping < PRUNED) | (remapping > rows - 1)).nonzero()[0])
        raise SpecError(
            f"index_remapping of table {table.name!r} sends id {index} to row "
            f"{int(remapping[index])}; use one of its {rows} rows, or -1 for a pruned id"
        )
    return remapping.int()


def kept_rows(remapping: Tensor, table: Table) -> Tensor:
    """For each row of the pruned table, the id whose row it is."""
    ids = (remapping != PRUNED).nonzero().flatten()
    rows, order = remapping[ids].sort()
    if not rows.long().equal(torch.arange(len(ids), device=ids.device)):
        raise SpecError(
            f"index_remapping of table {table.name!r} keeps {len(ids)} ids; send them to the rows "
            f"0 to {len(ids) - 1}, one to each, and the others to -1"
        )
    return ids[order]


def readable(data: Tensor, row_format: RowFormat, dim: int, aligned: bool) -> Tensor:
    """`data` itself if kernels can read it where it is, and otherwise a copy without padding."""
    alignment = row_format.cuda_alignment(dim) if aligned else 1
    if data.is_contiguous() and (data.data_ptr() | data.shape[1]) % alignment == 0:
        return data
    rows = data[:, : row_format.row_bytes(dim)]
    return memory.allocate(rows.shape, torch.uint8, data.device).copy_(rows)


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
