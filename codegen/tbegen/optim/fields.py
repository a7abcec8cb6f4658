"""Shorthand for the attrs fields that the built-ins declare."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import attrs

from tbegen.errors import SpecError


def _within(accepts: Callable[[Any], bool], allowed: str) -> Callable[[Any, Any, Any], None]:
    def check(optimizer: object, field: "attrs.Attribute[float]", value: object) -> None:
        if not (isinstance(value, numbers.Real) and accepts(value)):
            raise SpecError(f"{type(optimizer).__name__}.{field.name} is {value!r}; use {allowed}")

    return check


non_negative = _within(lambda value: 0 <= value < math.inf, "a finite number, 0 or more")
fraction = _within(lambda value: 0 <= value <= 1, "a number from 0 to 1")
below_one = _within(lambda value: 0 <= value < 1, "a number that is at least 0 and less than 1")


def nonzero(*names: str) -> Any:
    """The default of a compile-time flag that is set if none of these float fields is zero."""
    return attrs.Factory(
        lambda optimizer: all(getattr(optimizer, name) != 0 for name in names), takes_self=True
    )
