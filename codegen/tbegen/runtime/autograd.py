"""The lookup whose backward updates the tables. Eager and compiled code share one formula."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tbegen.engine import Batch, Lookup, Rule, Step
from tbegen.runtime import torch_private, traced
from tbegen.runtime.group import TableGroup
from tbegen.runtime.replication import is_replicated, refuse_replication
from tbegen.runtime.scaling import Scaling, is_float16_autocast
from tbegen.runtime.stepping import Stamp, Stepper

_tickets = itertools.count(1)


class Schedule(Protocol):
    """What each update asks of its owner's optimizer."""

    scaling: Scaling

    def hyperparameters_for_update(self) -> Sequence[float | Tensor]: ...


class _Updater:
    def __init__(
        self,
        group: TableGroup,
        schedule: Schedule,
        frozen: Callable[[], Collection[int]],
        agree: Callable[[Tensor], object] | None,
        rules: Rule,
    ) -> None:
        self.group, self.schedule, self.frozen, self.agree = group, schedule, frozen, agree
        self.rules = int(rules)
        self.is_stale = False
        self.is_exported = False

    def __call__(self, lookups: Sequence[Lookup]) -> None:
        if self.is_stale:
            raise RuntimeError(
                "the module was moved, cast or given new tensors between a lookup and its "
                "backward; run the lookup again"
            )
        values = self.schedule.hyperparameters_for_update()
        scaling, scales, skip = self.schedule.scaling, None, None
        if scaling.scaler is not None:
            scales, skip = scaling.unscale(lookups, self.agree)
        self.group.apply(lookups, Step(values, self.frozen(), scales, skip, self.rules))
        if self.is_exported and not (
            self.group.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        ):
            self.group.wait()
            self.group.follow()


class FusedLookup:
    """Trains a group inside backward. It refers to no module, so tables are freed with theirs.

    `frozen` gives the tables that are frozen now. `agree` is for shards, whose rows no other rank
    has: it turns a tensor into the greatest of all ranks', in place. A module that has moved to
    another group passes its former lookup as `replaces`.
    """

    def __init__(
        self,
        group: TableGroup,
        schedule: Schedule,
        frozen: Callable[[], Collection[int]] = frozenset,
        *,
        agree: Callable[[Tensor], object] | None = None,
        rules: Rule = Rule.REFUSE_NON_FINITE,
        replaces: "FusedLookup | None" = None,
    ) -> None:
        self.group = group
        self.before_traced_lookup: Callable[[], None] = lambda: None
        """For what the tables' owner checks in each lookup, and a compiled graph cannot."""
        self._updater = _Updater(group, schedule, frozen, agree, rules)
        self.stepper = Stepper(self._updater, group.device)
        self._device_type = "cpu" if group.device.type == "meta" else group.device.type
        self._plans_ahead = group.signature.targets != ("cpu",)
        self.handle = traced.handle_for(self)
        self.handle_number = int(self.handle)
        self.layout = traced.layout_of(group)
        if replaces is not None:
            replaces._updater.is_stale = True
            # A cast or a partial load may keep the tables that a program has.
            self._updater.is_exported = replaces._updater.is_exported

    def __call__(self, batch: Batch) -> Tensor:
        """The eager lookup."""
        if not torch.is_grad_enabled():
            return self.group.lookup(batch)
        apply = _Function.apply if torch_private.under_functorch() else _apply_directly
        output: Tensor = apply(self.stepper.anchor, batch.per_sample_weights, self, batch)
        return output

    def compiled(self, batch: Batch) -> Tensor:
        """The lookup under torch.compile."""
        anchor = self.stepper.anchor if torch.is_grad_enabled() else None
        is_float16 = is_float16_autocast(self._device_type)
        output: Tensor
        output, _ = traced.fused_lookup(
            anchor, self.handle, *batch, self.layout, is_float16, is_replicated()
        )
        return output

    def share_with_program(self) -> None:
        """What runs or saves an exported program cannot wait for an update, so backward does."""
        self._updater.is_exported = True
        self.group.wait()
        self.group.follow()

    def forward(
        self, batch: Batch, is_float16: bool | None = None, is_replica: bool = False
    ) -> tuple[Tensor, Stamp]:
        """A lookup that may train. The flags tell of an autocast or a wrapper in its trace."""
        updater = self._updater
        frozen = updater.frozen()
        if not frozen or len(frozen := tuple(frozen)) < len(self.group.storage.tables):
            if updater.agree is None:
                refuse_replication(is_replica)
            if is_float16_autocast(self._device_type) if is_float16 is None else is_float16:
                updater.schedule.scaling.require_scaler()
        # A recomputation's backward brings the first lookup's ticket.
        is_planned = not self.stepper.note_recomputation() and self._plans_ahead
        ticket = next(_tickets) if is_planned else 0
        return self.group.lookup(batch, ticket), Stamp(self.group.version, frozen or (), ticket)

    def backward(self, stamp: Stamp, batch: Batch, grad: Tensor) -> Lookup:
        """What the step needs of a lookup."""
        if stamp.version != self.group.version:
            if self.stepper.is_recomputing():
                raise RuntimeError(
                    "a checkpointed lookup was recomputed from tables that have been updated "
                    "since; add the losses up and call backward() once"
                )
            if self.group.signature.pooling == "max":
                refuse_changed_tables("max pooling")
        if stamp.frozen and not frozenset(self._updater.frozen()).issuperset(stamp.frozen):
            raise RuntimeError(
                "a table was frozen during this lookup and is not now; unfreeze it after "
                "backward(), or look up under torch.no_grad() instead"
            )
        return Lookup(batch, grad, (), None, stamp.ticket)

    def sample_weight_gradient(self, stamp: Stamp, batch: Batch, grad: Tensor) -> Tensor:
        return sample_weight_gradient(self.group, batch, grad, stamp.version != self.group.version)


def save_batch(ctx: Any, batch: Batch, *others: Tensor | None) -> None:
    """Through autograd, which then raises if the caller changes a tensor before backward."""
    indices, offsets, weights, ctx.batch_sizes = batch
    ctx.save_for_backward(
        indices.clone() if indices.is_inference() else indices,
        offsets.clone() if offsets.is_inference() else offsets,
        weights.clone() if weights is not None and weights.is_inference() else weights,
        *others,
    )


def saved_batch(ctx: Any) -> Batch:
    indices, offsets, per_sample_weights = ctx.saved_tensors
    return Batch(indices, offsets, per_sample_weights, ctx.batch_sizes)


def refuse_changed_tables(what: str) -> None:
    raise RuntimeError(
        f"the gradient of {what} needs the rows that the lookup read, but the tables have been "
        "updated since; add the losses up and call backward() once"
    )


def sample_weight_gradient(
    group: TableGroup, batch: Batch, grad: Tensor, tables_changed: bool
) -> Tensor:
    if tables_changed:
        refuse_changed_tables("per_sample_weights")
    if torch.is_grad_enabled():
        raise RuntimeError("per_sample_weights has no second derivative; leave create_graph off")
    return group.sample_weight_gradient(batch, grad)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, weights: Tensor | None, fused: FusedLookup, batch: Batch
    ) -> Tensor:
        output, ctx.stamp = fused.forward(batch)
        save_batch(ctx, batch)
        ctx.fused = fused
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fused, batch, weights_grad = ctx.fused, saved_batch(ctx), None
        lookup = fused.backward(ctx.stamp, batch, grad)
        if ctx.needs_input_grad[1]:
            weights_grad = fused.sample_weight_gradient(ctx.stamp, batch, grad)
        fused.stepper.stash_from(ctx, lookup)
        # The anchor's node may be a warm-up's, on a stream that joins a capture only if a gradient
        # goes to it. Nothing reads the value.
        capturing = grad.is_cuda and torch.cuda.is_current_stream_capturing()
        anchor_grad = torch.empty_like(fused.stepper.anchor) if capturing else None
        return anchor_grad, weights_grad, None, None


_apply_directly = torch_private.direct_apply(_Function)
