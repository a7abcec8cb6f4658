"""The keys of quantised rows in a `state_dict`. Each names its format, so none is misread."""

import re
from collections.abc import Collection, Sequence

from tbegen.spec import Table
from tbegen.spec.row_format import row_format

_FLOAT8_KEY = re.compile(r"rows_(\d+)_(fp8|fp8_e[1-6]b(?:0|[1-9]\d?))x(\d+)")


def row_keys(tables: Sequence[Table], formats: Sequence[str]) -> list[str]:
    return [f"rows_{i}_{formats[i]}x{table.dim}" for i, table in enumerate(tables)]


def saved_formats(
    tables: Sequence[Table], formats: Sequence[str], keys: Collection[str]
) -> tuple[str, ...]:
    """An fp8 table takes the saved range, since the range follows the values that it replaces."""
    matches = filter(None, map(_FLOAT8_KEY.fullmatch, keys))
    saved = {(int(match[1]), int(match[3])): match[2] for match in matches}
    return tuple(
        saved.get((i, table.dim), own) if row_format(own).kind == "float8" else own
        for i, (table, own) in enumerate(zip(tables, formats, strict=True))
    )
