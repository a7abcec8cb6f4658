"""The kinds of state that an optimizer keeps for a table."""

import numbers

import attrs
import torch

from tbegen.errors import SpecError
from tbegen.spec.validation import is_dtype


@attrs.frozen
class State:
    """`init` is a number, or the name of one of the optimizer's float fields."""

    init: float | str = 0.0
    dtype: torch.dtype = attrs.field(default=torch.float32, validator=is_dtype)

    def __attrs_post_init__(self) -> None:
        if isinstance(self.init, bool) or not isinstance(self.init, numbers.Real | str):
            raise SpecError(f"init is {self.init!r}; use a number or the name of a float field")

    def initial_value(self, optimizer: object) -> float:
        return float(getattr(optimizer, self.init) if isinstance(self.init, str) else self.init)

    def shape(self, rows: int, dim: int) -> tuple[int, ...]:
        """The shape in which a table's state is stored."""
        return (rows, dim) if isinstance(self, PerElement) else (rows,)


@attrs.frozen
class PerElement(State):
    """One number for each weight. `update` sees it as `[n, dim]`."""


@attrs.frozen
class PerRow(State):
    """One number for each row. `update` sees it as `[n, 1]`."""
