"""Tells autograd that a library's `update` writes its tensors, which the stable ABI cannot."""

from typing import Any

import torch

_registrations: list[torch.library.Library] = []  # which last as long as their objects


def register(namespace: str) -> None:
    op = getattr(torch.ops, namespace).update.default

    def update(keys: Any, weights: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        torch.autograd.graph.increment_version([*weights, *state])
        while keys.has(torch.DispatchKey.ADInplaceOrView):  # tracing leaves earlier keys in too
            keys = keys.remove(keys.highestPriorityTypeId())
        op.redispatch(keys, weights, state, *args, **kwargs)

    library = torch.library.Library(namespace, "IMPL")
    library.impl("update", update, "ADInplaceOrView", with_keyset=True)
    _registrations.append(library)
