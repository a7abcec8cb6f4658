"""Parameters that an update may still be writing on another thread or stream."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tbegen.runtime import torch_private
from tbegen.runtime.group import TableGroup

_groups: Any = WeakIdKeyDictionary()

# A loop uses these in every step, and waiting for them would lose the overlap.
_READ_NO_VALUE: set[Any] = {
    *(
        getattr(getattr(torch.Tensor, name), accessor)
        for name in ("grad", "requires_grad", "shape", "dtype", "device", "is_leaf", "grad_fn")
        for accessor in ("__get__", "__set__")
    ),
    *(torch.Tensor.requires_grad_, torch.Tensor.size, torch.Tensor.numel, torch.Tensor.dim),
    torch.Tensor.__hash__,
}


class AwaitedParameter(torch.nn.Parameter):
    """Any op on it comes after its table's pending updates."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_subclasses():
            if func not in _READ_NO_VALUE:
                for group in _groups_in([*args, *kwargs.values()]):
                    group.follow()
            return func(*args, **kwargs)


def _groups_in(values: Iterable[Any]) -> set[TableGroup]:
    found: set[TableGroup] = set()
    for value in values:
        if isinstance(value, list | tuple):
            found |= _groups_in(value)
        elif isinstance(value, AwaitedParameter) and value in _groups:
            found.add(_groups[value]())
    return found - {None}


def await_updates(group: TableGroup) -> None:
    """Make the group's parameters wait for its updates. The objects stay: others hold them."""
    for weight in group.storage.weights:
        if type(weight) in (torch.nn.Parameter, AwaitedParameter):
            weight.__class__ = AwaitedParameter
            _groups[weight] = weakref.ref(group)
