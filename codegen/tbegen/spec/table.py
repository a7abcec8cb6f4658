"""The shape and name of one embedding table."""

from collections import Counter
from collections.abc import Iterable

import attrs

from tbegen.errors import SpecError
from tbegen.spec.validation import MAX_DIM, MAX_ROWS, whole_number


def _rows(value: int) -> int:
    return whole_number("rows", value, 0, MAX_ROWS)


def _dim(value: int) -> int:
    return whole_number("dim", value, 1, MAX_DIM)


@attrs.frozen
class Table:
    """`rows` vectors of `dim` numbers. Row `padding_idx` is never read or trained."""

    rows: int = attrs.field(converter=_rows)
    dim: int = attrs.field(converter=_dim)
    name: str | None = None
    padding_idx: int | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise SpecError(f"name is {self.name!r}; use a string, or None")
        if self.padding_idx is not None:
            index = whole_number("padding_idx", self.padding_idx, -self.rows, self.rows - 1)
            object.__setattr__(self, "padding_idx", index % self.rows)


def table_names(given: Iterable[str | None]) -> tuple[str, ...]:
    """Each table's name, with `table_<index>` for those that have none."""
    names = tuple(f"table_{index}" if name is None else name for index, name in enumerate(given))
    for name, count in Counter(names).items():
        if count > 1:
            raise SpecError(f"{count} tables are named {name!r}; give each a name of its own")
    return names
