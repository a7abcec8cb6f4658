"""Whether data from a file or a `state_dict` has the form that its reader relies on.

| A form that is | Describes |
|---|---|
| a dict of forms | a mapping with at least those keys |
| a list of one form | a list or tuple of such members |
| a range | an int in it |
| a compiled pattern | a string that matches it |
| a type, or a union | an instance |
"""

import re
import reprlib
from collections.abc import Mapping
from types import UnionType
from typing import Any

INT64 = range(-(2**63), 2**63)
COUNT = range(2**63)
STEP = range(2**53)
"""Kernels see the step as a double."""


def misfit(value: Any, form: Any, place: str) -> str | None:
    """What is wrong with the first part of `value` that does not fit. `place` names `value`."""
    if isinstance(form, dict) and isinstance(value, Mapping):
        if missing := [key for key in form if key not in value]:
            return f"{place} lacks {missing[0]!r}"
        parts = (misfit(value[key], form[key], f"{place}[{key!r}]") for key in form)
    elif isinstance(form, list) and isinstance(value, list | tuple):
        parts = (misfit(member, form[0], f"{place}[{i}]") for i, member in enumerate(value))
    else:
        return None if _fits(value, form) else f"{place} is {reprlib.repr(value)}"
    return next(filter(None, parts), None)


def _fits(value: object, form: object) -> bool:
    if isinstance(form, range):
        return type(value) is int and value in form
    if isinstance(form, re.Pattern):
        return isinstance(value, str) and bool(form.fullmatch(value))
    return isinstance(form, type | UnionType) and isinstance(value, form)
