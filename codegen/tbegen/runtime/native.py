"""Drives a generated library."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tbegen.compiler import Plan
from tbegen.engine import Batch, Encoding, Lookup, Step, Storage
from tbegen.runtime import torch_private
from tbegen.spec import Table
from tbegen.toolchain import library_for

# Through torch's stable ABI, an op cannot raise these itself.
_ERRORS = {
    "out of memory on cuda": torch.OutOfMemoryError,
    "a gradient is not finite": FloatingPointError,
    "host memory cannot be pinned": MemoryError,
}


def call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs an op of a generated library, and gives its error the right class."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        for beginning, kind in _ERRORS.items():
            if str(error).startswith(beginning):
                raise kind(str(error)) from None
        raise


def padding_rows(tables: Sequence[Table]) -> list[int]:
    return [-1 if table.padding_idx is None else table.padding_idx for table in tables]


def lookup_lists(lookups: Sequence[Lookup]) -> tuple[Any, ...]:
    """As the ops take them. A list takes microseconds to convert, so the unused ones are None."""
    tensors: list[Tensor] = []
    weights = sizes = features = winners = None
    for batch, grad, own_features, own_winners, _ in lookups:
        tensors += grad, batch.indices, batch.offsets
        if weights is None and batch.per_sample_weights is not None:
            weights = [each.batch.per_sample_weights for each in lookups]
        if sizes is None and batch.batch_sizes:
            sizes = [each.batch.batch_sizes for each in lookups]
        if features is None and own_features:
            features = [each.features for each in lookups]
        if winners is None and own_winners is not None:
            winners = [each.winners for each in lookups]
    return tensors, weights, sizes, features, winners


_unreleased: list[tuple[Any, int]] = []


def _release(ops: Any, handle: int, is_cuda: bool) -> None:
    """This waits for the device, which would break a graph's capture; then a later call does it."""
    if is_cuda and torch.cuda.is_current_stream_capturing():
        _unreleased.append((ops, handle))
        return
    with torch_private.outside_tracers():
        call(ops._release, handle)
        while is_cuda and _unreleased:
            ops, handle = _unreleased.pop()
            call(ops._release, handle)


class NativeEngine:
    """The tables, bound once to a library so that a call's cost does not grow with their number."""

    def __init__(self, plan: Plan, storage: Storage) -> None:
        ops = library_for(plan).ops
        state = [tensor for table in storage.states for tensor in table.values()]
        encoding = storage.encoding or Encoding(())
        no_keys = storage.step.new_empty(0)
        with torch_private.without_subclasses():
            self._handle = ops._bind(
                list(storage.weights),
                None if plan.signature.optimizer is None else state,
                [storage.step, storage.seed, storage.skipped],
                [*storage.frozen_steps, *storage.table_steps],
                bool(storage.frozen_steps),
                list(storage.feature_table_map),
                padding_rows(storage.tables),
                [ids if isinstance(ids, Tensor) else no_keys for ids in storage.row_ids],
                [0 if isinstance(ids, Tensor) else ids for ids in storage.row_ids],
                [str(t.name).encode(errors="backslashreplace").decode() for t in storage.tables],
                list(encoding.formats),
                [table.dim for table in storage.tables] if encoding.formats else [],
                list(encoding.remappings),
                encoding.allow_pruned_ids,
            )
        weakref.finalize(self, _release, ops, self._handle, storage.step.is_cuda)
        self._ops = ops
        self._lookup = torch_private.unwrapped(ops._lookup)
        self._update = torch_private.unwrapped(ops._update)
        self._written = [*storage.weights, *state]
        self._device = storage.step.device
        self._is_cuda = plan.signature.targets != ("cpu",)

    def lookup(self, batch: Batch, ticket: int = 0) -> Tensor:
        output: Tensor = call(self._lookup, self._handle, *batch, ticket)
        return output

    def winners(self, batch: Batch) -> tuple[Tensor, Tensor]:
        output, winners = call(self._ops._winners, self._handle, *batch)
        return output, winners

    def sample_weight_gradient(self, batch: Batch, grad: Tensor) -> Tensor:
        result: Tensor = call(self._ops._sample_weight_gradient, self._handle, grad, *batch)
        return result

    def update(self, lookups: Sequence[Lookup], step: Step) -> None:
        values, frozen, scales, skip, rules = step
        on_device = tickets = None
        if self._is_cuda:
            tickets = [lookup.ticket for lookup in lookups]
            if any(isinstance(value, Tensor) for value in values):
                on_device = self._on_device(values)
                pairs = zip(values, on_device, strict=True)
                values = [value if tensor is None else 0.0 for value, tensor in pairs]
        numbers = list(map(float, values))
        # First, since a Ctrl-C during the update is raised as soon as it returns.
        torch_private.increment_versions(self._written)
        call(
            self._update,
            self._handle,
            *lookup_lists(lookups),
            tickets,
            numbers,
            on_device,
            [*frozen] or None,
            scales,
            skip,
            rules,
        )

    def follow(self) -> None:
        call(self._ops._follow, self._handle)

    def wait(self) -> None:
        call(self._ops._flush, self._handle)

    def _on_device(self, values: Sequence[float | Tensor]) -> list[Tensor | None]:
        """The values that kernels read in place, so that the host need not wait for them."""
        return [
            value if isinstance(value, Tensor) and value.device == self._device else None
            for value in values
        ]
