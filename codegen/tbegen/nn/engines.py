"""Chooses what computes for a set of tables, and drives a generated library."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch

from tbegen import forks
from tbegen.compiler import Plan
from tbegen.errors import SpecError
from tbegen.reference import ReferenceEngine
from tbegen.spec.engine import Batch, Engine, Storage
from tbegen.spec.validation import require_choice
from tbegen.toolchain import library_for

BACKENDS = ("auto", "cuda-emulator", "reference")


def target_for(backend: str, device: torch.device) -> str:
    require_choice("backend", backend, BACKENDS)
    if backend == "cuda-emulator":
        if device.type not in ("cpu", "meta"):
            raise SpecError(f"the emulator takes CPU tensors, not {device}; use backend='auto'")
        return backend
    if device.type not in ("cpu", "cuda", "meta") and backend != "reference":
        raise SpecError(f"there are no kernels for device {device}; use 'cpu' or 'cuda'")
    return "cuda" if device.type == "cuda" else "cpu"


class LazyEngine:
    """Builds or finds the library on first use, so a module may move before it compiles."""

    def __init__(self, plan: Plan, storage: Storage, backend: str) -> None:
        self.plan = plan
        self.storage = storage
        self.device = storage.step.device
        self._backend = backend
        self._engine: Engine | None = None
        self._lock = forks.new_lock()

    def get(self) -> Engine:
        if self._engine is None:
            with self._lock:
                self._engine = self._engine or self._make()
        return self._engine

    def wait(self) -> None:
        if self._engine is not None:
            self._engine.wait()

    def _make(self) -> Engine:
        if self._backend == "reference":
            return ReferenceEngine(self.plan.signature, self.storage)
        return NativeEngine(self.plan, self.storage)


_unreleased: list[tuple[Any, int]] = []


def _release(ops: Any, handle: int, is_cuda: bool) -> None:
    """This waits for the device, which would break a graph's capture; then a later call does it."""
    if is_cuda and torch.cuda.is_current_stream_capturing():
        _unreleased.append((ops, handle))
        return
    ops._release(handle)
    while is_cuda and _unreleased:
        ops, handle = _unreleased.pop()
        ops._release(handle)


class NativeEngine:
    """The tables, bound once to a library so that a call's cost does not grow with their number."""

    def __init__(self, plan: Plan, storage: Storage) -> None:
        ops = library_for(plan).ops
        state = [tensor for table in storage.states for tensor in table.values()]
        self._handle = ops._bind(
            list(storage.weights),
            None if plan.signature.optimizer is None else state,
            [storage.step, storage.seed, storage.skipped],
            list(storage.feature_table_map),
            [-1 if table.padding_idx is None else table.padding_idx for table in storage.tables],
            list(storage.row_keys),
            list(storage.first_ids),
            [
                str(table.name).encode(errors="backslashreplace").decode()
                for table in storage.tables
            ],
            list(storage.formats),
            [table.dim for table in storage.tables] if storage.formats else [],
            list(storage.remappings),
            storage.allow_pruned_ids,
        )
        weakref.finalize(self, _release, ops, self._handle, storage.step.is_cuda)
        self._ops = ops
        # Without their Python wrappers, which a small batch would feel.
        self._lookup = ops._lookup.default._op
        self._update = ops._update.default._op
        self._written = [*storage.weights, *state]
        self._device = storage.step.device
        self._is_cuda = plan.signature.targets != ("cpu",)

    def lookup(self, batch: Batch) -> torch.Tensor:
        output: torch.Tensor = self._lookup(self._handle, *batch, getattr(batch, "ticket", 0))
        return output

    def sample_weight_gradient(self, batch: Batch, grad: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._ops._sample_weight_gradient(self._handle, grad, *batch)
        return result

    def update(
        self,
        lookups: Sequence[tuple[Batch, torch.Tensor]],
        hyperparameters: Sequence[float | torch.Tensor],
        frozen: Collection[int],
    ) -> None:
        tensors: list[torch.Tensor] = []
        weights = sizes = on_device = tickets = None
        for batch, grad in lookups:
            tensors += grad, batch.indices, batch.offsets
            if weights is None and (batch.per_sample_weights is not None or batch.batch_sizes):
                weights = [batch.per_sample_weights for batch, _ in lookups]
                sizes = [batch.batch_sizes for batch, _ in lookups]
        if self._is_cuda:
            tickets = [getattr(batch, "ticket", 0) for batch, _ in lookups]
            if any(isinstance(value, torch.Tensor) for value in hyperparameters):
                on_device = self._on_device(hyperparameters)
                pairs = zip(hyperparameters, on_device, strict=True)
                hyperparameters = [value if tensor is None else 0.0 for value, tensor in pairs]
        numbers = list(map(float, hyperparameters))
        # First, since a Ctrl-C during the update is raised as soon as it returns.
        torch._C._increment_version(self._written)
        self._update(
            self._handle, tensors, numbers, weights, sizes, on_device, [*frozen] or None, tickets
        )

    def wait(self) -> None:
        self._ops._flush(self._handle)

    def _on_device(self, values: Sequence[float | torch.Tensor]) -> list[torch.Tensor | None]:
        """The values that kernels read in place, so that the host need not wait for them."""
        return [
            value if isinstance(value, torch.Tensor) and value.device == self._device else None
            for value in values
        ]
