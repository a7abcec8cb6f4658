"""Lets a lookup that has only tensors, as in an exported program, wait for their updates."""

import weakref
from collections.abc import Sequence

import torch

from tbegen.nn.engines import LazyEngine

_asynchronous: list[weakref.ref[LazyEngine]] = []


def watch(engine: LazyEngine) -> None:
    if engine.plan.signature.enable_async_update:
        _asynchronous.append(weakref.ref(engine, _asynchronous.remove))


def wait_for_updates(weights: Sequence[torch.Tensor]) -> None:
    engines = list(filter(None, (found() for found in _asynchronous.copy())))
    addresses = {weight.data_ptr() for weight in weights} if engines else set()
    for engine in engines:
        if any(weight.data_ptr() in addresses for weight in engine.storage.weights):
            engine.wait()
