"""Reads the `state_dict` of the torch.optim class that has an optimizer's name and formula."""

import inspect
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from tbegen.errors import SpecError
from tbegen.spec import Optimizer

# These choose among torch's implementations of one formula.
_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}


def is_from_torch(saved: Mapping[str, Any]) -> bool:
    return "maximize" in saved and "tbegen.version" not in saved


def group_from_torch(saved: Mapping[str, Any], optimizer: Optimizer, place: str) -> dict[str, Any]:
    """Without the options that are fixed in `optimizer`, which must be the same there."""
    kind: Any = type(optimizer)
    namesake = getattr(torch.optim, kind.__name__, None)
    if not inspect.isclass(namesake):
        raise SpecError(
            f"{place} was saved by a class of torch.optim, which has no {kind.__name__}; use the "
            "tbegen optimizer of that class's name"
        )
    fields = attrs.fields_dict(kind) if attrs.has(kind) else {}
    flags = {name for name in fields if isinstance(getattr(optimizer, name), bool)}
    for name in (flags | {"maximize"}) & saved.keys():
        if bool(saved[name]) != (own := getattr(optimizer, name, False)):
            raise SpecError(
                f"{place} was saved with {name}={saved[name]}, and this {kind.__name__} has "
                f"{name}={own}; construct the optimizer that has the saved formula"
            )
    dropped = flags | _IMPLEMENTATION | {"maximize"}
    return {name: value for name, value in saved.items() if name not in dropped}


def state_from_torch(given: object, wanted: Mapping[str, Tensor]) -> object:
    """torch keeps state in its parameter's dtype, and counts steps in a float, if at all."""
    if not isinstance(given, Mapping):
        return given
    state = {name: value for name, value in given.items() if value is not None}
    if not state:
        return state
    state["step"] = torch.as_tensor(state.get("step", 0))
    if "touched" in wanted:  # torch's SGD has a momentum buffer once every row has had a gradient
        state.setdefault("touched", torch.ones_like(wanted["touched"], device="cpu"))
    return {
        name: value.to(wanted[name].dtype) if name in wanted and torch.is_tensor(value) else value
        for name, value in state.items()
    }
