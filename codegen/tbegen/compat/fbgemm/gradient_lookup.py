"""A lookup in one flat parameter, whose backward gives that parameter a gradient.

The gradient is the generated update, run on tables of zeros by an optimizer that only stores it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from tbegen import compiler
from tbegen.compat.fbgemm import layout
from tbegen.compat.fbgemm.bounds import PRUNED
from tbegen.compat.fbgemm.guard import Request
from tbegen.engine import Batch, Lookup, Step, Storage
from tbegen.runtime import TableGroup, make_batch, memory, target_for
from tbegen.runtime.autograd import sample_weight_gradient, save_batch, saved_batch
from tbegen.runtime.compiling import uncompiled
from tbegen.spec import Optimizer, Row, Signature, Table

_plan = functools.lru_cache(maxsize=64)(compiler.plan)


@attrs.frozen
class StoreGradient(Optimizer):
    def update(self, row: Row) -> None:
        row.weight = row.grad


@attrs.frozen(eq=False)
class GradientLookup:
    """Binds the parameter anew in each call, since torch may move, cast or replace it."""

    tables: Sequence[Table]
    features: Sequence[int]
    pooling: str
    output_dtype: torch.dtype
    backend: str
    skipped: Tensor

    @uncompiled
    def __call__(
        self, weights: Tensor, request: Request, joint_ids: Tensor | None = None
    ) -> Tensor:
        """With `joint_ids`, the rows of a 2-d `weights`, the gradient is sparse."""
        batch = make_batch(*request, len(self.features), weights.device)
        output: Tensor = _Function.apply(  # type: ignore[no-untyped-call]
            weights, batch.per_sample_weights, joint_ids, self, batch
        )
        return output

    def signature(self, dtype: torch.dtype, device: torch.device) -> Signature:
        return Signature(
            StoreGradient(),
            self.pooling,
            dims=[table.dim for table in self.tables],
            dtype=dtype,
            output_dtype=self.output_dtype,
            stochastic_rounding=False,
            on_bad_index="skip",
            targets=[target_for(self.backend, device)],
        )

    def views(self, flat: Tensor) -> list[Tensor]:
        shapes = [(table.rows, table.dim) for table in self.tables]
        return layout.Layout.of(shapes, flat.dtype, aligned=False).views(flat)

    def engine(self, flat: Tensor) -> TableGroup:
        plan, weights = _plan(self.signature(flat.dtype, flat.device)), self.views(flat)
        if plan.signature.targets != ("cpu",):
            weights = list(map(_aligned, weights))
        step, seed = (memory.new_counter(0, flat.device) for _ in range(2))
        states: list[dict[str, Tensor]] = [{} for _ in weights]
        storage = Storage(self.tables, self.features, weights, states, step, seed, self.skipped)
        return TableGroup(plan, storage, self.backend)

    def dense_gradient(self, like: Tensor, batch: Batch, grad: Tensor) -> Tensor:
        result = torch.zeros_like(like)
        engine = self.engine(result)
        engine.apply([Lookup(batch, grad)], Step([]))
        for view, written in zip(self.views(result), engine.storage.weights, strict=True):
            if written.data_ptr() != view.data_ptr():
                view.copy_(written)
        return result

    def sparse_gradient(self, like: Tensor, batch: Batch, grad: Tensor, ids: Tensor) -> Tensor:
        """One entry for each distinct row: the dense gradient of a table of those rows alone."""
        # The added id makes PRUNED the first of the distinct ones, so that its slot is PRUNED too.
        distinct, slots = torch.cat([ids.new_full((1,), PRUNED), ids]).unique(return_inverse=True)
        touched = Table(len(distinct) - 1, like.shape[1], name="touched rows")
        compact = attrs.evolve(self, tables=[touched], features=[0] * len(self.features))
        values = compact.dense_gradient(
            like.new_empty(touched.rows, touched.dim), batch._replace(indices=slots[1:] - 1), grad
        )
        return torch.sparse_coo_tensor(
            distinct[None, 1:], values, like.shape, check_invariants=False, is_coalesced=True
        )


def _aligned(view: Tensor) -> Tensor:
    step = layout.alignment(view.shape, view.dtype) * view.element_size()
    return view.clone() if view.data_ptr() % step else view


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        per_sample_weights: Tensor | None,
        joint_ids: Tensor | None,
        lookup: GradientLookup,
        batch: Batch,
    ) -> Tensor:
        ctx.engine = lookup.engine(weights)
        output: Tensor = ctx.engine.lookup(batch)
        save_batch(ctx, batch)
        ctx.lookup, ctx.joint_ids = lookup, joint_ids
        ctx.weights, ctx.version = weights, weights._version
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lookup, weights, batch = ctx.lookup, ctx.weights, saved_batch(ctx)
        table_grad = sample_grad = None
        if ctx.needs_input_grad[1]:
            changed = weights._version != ctx.version
            sample_grad = sample_weight_gradient(ctx.engine, batch, grad, changed)
        if ctx.needs_input_grad[0] and ctx.joint_ids is None:
            table_grad = lookup.dense_gradient(weights, batch, grad)
        elif ctx.needs_input_grad[0]:
            table_grad = lookup.sparse_gradient(weights, batch, grad, ctx.joint_ids)
        return table_grad, sample_grad, None, None, None
