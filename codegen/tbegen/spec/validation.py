"""Field checks that the spec classes share."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from tbegen.errors import SpecError

MAX_DIM = 65_536
MAX_ROWS = 2**32 - 1

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

Validator = Callable[[Any, "attrs.Attribute[Any]", Any], None]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def one_of(choices: Sequence[object]) -> Validator:
    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        require_choice(field.name, value, choices)

    return check


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    # Types are compared too, because 1 == True.
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        allowed = ", ".join(map(repr, choices))
        raise SpecError(f"{name} is {value!r}; use one of {allowed}")


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """`value` as an int. NumPy and torch integers pass; floats and bools do not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        raise SpecError(f"{name} is {value!r}; use a whole number from {low:,} to {high:,}")
    return number


is_flag = one_of((False, True))
is_dtype = one_of(tuple(DTYPES.values()))
