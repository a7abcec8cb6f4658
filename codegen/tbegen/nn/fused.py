"""The lookup whose backward updates the tables."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tbegen.nn.engines import LazyEngine
from tbegen.nn.param_groups import FusedOptimizer
from tbegen.nn.stepping import Lookups, Stepper
from tbegen.spec.engine import Batch, TrainingBatch

_tickets = itertools.count(1)


class _Updater:
    def __init__(self, engine: LazyEngine, optimizer: FusedOptimizer, frozen: set[int]) -> None:
        self.engine = engine
        self.optimizer = optimizer
        self.frozen = frozen
        self.count = 0
        self.is_stale = False
        self.is_exported = False
        """A program shares the tables, and whatever runs or saves it cannot wait for an update."""

    def __call__(self, lookups: Lookups) -> None:
        if self.is_stale:
            raise RuntimeError(
                "the module was moved, cast or given new tensors between a lookup and its "
                "backward; run the lookup again"
            )
        try:
            self.engine.get().update(lookups, self.optimizer._values_for_update(), self.frozen)
        except KeyboardInterrupt:  # which may come just after the update
            self.count += 1
            raise
        self.count += 1
        if self.is_exported and not (
            self.engine.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        ):
            self.engine.wait()


class FusedLookup:
    """Refers to no module, so that a module's tables are freed as soon as it is."""

    def __init__(
        self,
        engine: LazyEngine,
        optimizer: FusedOptimizer,
        frozen: set[int],
        is_sharded: bool = False,
    ) -> None:
        """`is_sharded` says that no other rank has these rows, so DDP around them is harmless."""
        self.engine = engine
        self.is_sharded = is_sharded
        self.updater = _Updater(engine, optimizer, frozen)
        self.stepper = Stepper(self.updater, engine.device)
        self.before_traced_lookup: Callable[[], None] = lambda: None
        """For what the tables' owner checks in each lookup, and a compiled graph cannot."""
        self._plans_ahead = engine.plan.signature.targets != ("cpu",)

    def __call__(self, batch: Batch) -> torch.Tensor:
        apply = _Function.apply if _under_functorch() else _apply_directly
        output: torch.Tensor = apply(self.stepper.anchor, batch.per_sample_weights, self, batch)
        return output

    def lookup_for_training(self, batch: Batch) -> tuple[torch.Tensor, int]:
        """The output, and the ticket for the batch's update, or 0."""
        if not self.is_sharded:
            self._refuse_replication()
        # A recomputation's backward brings the first lookup's ticket.
        if self.stepper.note_recomputation() or not self._plans_ahead:
            return self.engine.get().lookup(batch), 0
        ticket = next(_tickets)
        return self.engine.get().lookup(TrainingBatch.of(batch, ticket)), ticket

    def _refuse_replication(self) -> None:
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper is None or len(self.updater.frozen) == len(self.engine.storage.tables):
            return
        if wrapper.process_group.size() > 1:
            raise RuntimeError(
                "a fused TableBatchedEmbedding is inside DistributedDataParallel, where each rank "
                "would train its own copy and the copies would drift apart; use the sharded "
                "module, tbegen.distributed.ShardedEmbedding, or optimizer=None with "
                "tbegen.SparseOptimizer"
            )


def save_batch(ctx: Any, batch: Batch) -> None:
    """Through autograd, which then raises if the caller changes a tensor before backward."""
    indices, offsets, weights, ctx.batch_sizes = batch
    ctx.save_for_backward(
        indices.clone() if indices.is_inference() else indices,
        offsets.clone() if offsets.is_inference() else offsets,
        weights.clone() if weights is not None and weights.is_inference() else weights,
    )


def saved_batch(ctx: Any) -> Batch:
    indices, offsets, per_sample_weights = ctx.saved_tensors
    return Batch(indices, offsets, per_sample_weights, ctx.batch_sizes)


def refuse_changed_tables(tables_changed: bool) -> None:
    if tables_changed:
        raise RuntimeError(
            "the gradient of per_sample_weights needs the rows that the lookup read, but the "
            "tables have been updated since; add the losses up and call backward() once"
        )


def sample_weight_gradient(
    engine: LazyEngine, batch: Batch, grad: torch.Tensor, tables_changed: bool
) -> torch.Tensor:
    refuse_changed_tables(tables_changed)
    if torch.is_grad_enabled():
        raise RuntimeError("per_sample_weights has no second derivative; leave create_graph off")
    return engine.get().sample_weight_gradient(batch, grad)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        weights: torch.Tensor | None,
        fused: FusedLookup,
        batch: Batch,
    ) -> torch.Tensor:
        output, ctx.ticket = fused.lookup_for_training(batch)
        save_batch(ctx, batch)
        ctx.fused, ctx.updates, ctx.frozen = fused, fused.updater.count, fused.updater.frozen.copy()
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        fused, batch, weights_grad = ctx.fused, saved_batch(ctx), None
        changed = ctx.updates != fused.updater.count
        if changed and fused.stepper.is_recomputing():
            raise RuntimeError(
                "a checkpointed lookup was recomputed from tables that have been updated since; "
                "add the losses up and call backward() once"
            )
        if not ctx.frozen <= fused.updater.frozen:
            raise RuntimeError(
                "a table was frozen during this lookup and is not now; unfreeze it after "
                "backward(), or look up under torch.no_grad() instead"
            )
        if ctx.needs_input_grad[1]:
            weights_grad = sample_weight_gradient(fused.engine, batch, grad, changed)
        if ctx.ticket:
            batch = TrainingBatch.of(batch, ctx.ticket)
        fused.stepper.stash_quickly(ctx, batch, grad)
        # The anchor's node may be a warm-up's, on a stream that joins a capture only if a gradient
        # goes to it. Nothing reads the value.
        capturing = grad.is_cuda and torch.cuda.is_current_stream_capturing()
        anchor_grad = torch.empty_like(fused.stepper.anchor) if capturing else None
        return anchor_grad, weights_grad, None, None


# Function.apply only adds support for torch.func, at a cost that a small batch would feel.
_apply_directly: Any = super(torch.autograd.Function, _Function).apply
_under_functorch = torch._C._are_functorch_transforms_active
