"""FBGEMM's options that decide where a lookup's gradient goes, and what is left of it."""

from typing import Any

import torch
from torch import Tensor

from tbegen.compat.fbgemm.guard import Guard
from tbegen.engine import Batch
from tbegen.runtime.compiling import uncompiled


class _Substitute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, value: Tensor, limit: float | None) -> Tensor:
        ctx.limit = limit
        # A compiled graph may not return an alias of its input.
        return value.clone() if torch.compiler.is_compiling() else value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.limit is None else grad.clamp(-ctx.limit, ctx.limit), None, None


def substitute(carrier: Tensor, value: Tensor) -> Tensor:
    """Equals `value`, and sends its gradient to `carrier`."""
    output: Tensor = _Substitute.apply(carrier, value, None)  # type: ignore[no-untyped-call]
    return output


def clip_gradient(output: Tensor, limit: float) -> Tensor:
    clipped: Tensor = _Substitute.apply(output, output.detach(), limit)  # type: ignore[no-untyped-call]
    return clipped


@uncompiled
def clip_scaled_gradient(output: Tensor, limit: float, scaler: torch.amp.GradScaler) -> Tensor:
    """The limit is on the true gradient. An overflow stays, so that the step is skipped."""

    def clip(grad: Tensor) -> Tensor:
        bound = scaler.scale(grad.new_full((), limit, dtype=torch.float32))
        return torch.where(grad.isfinite(), grad.float().clamp(-bound, bound).to(grad.dtype), grad)

    # On a node of its own, so that the caller's hooks see the gradient before it is clipped.
    output.register_hook(clip)
    return substitute(output, output.detach())


def masks_weights(batch: Batch, feature_requires_grad: Tensor | None) -> bool:
    weights = batch.per_sample_weights
    return feature_requires_grad is not None and weights is not None and weights.requires_grad


def mask_weights(guard: Guard, repaired: Batch, feature_requires_grad: Tensor | None) -> Batch:
    """Give `per_sample_weights` a zero gradient in the features that ask for none."""
    indices, offsets, weights, sizes = repaired
    if feature_requires_grad is None or weights is None:
        return repaired
    feature_requires_grad = torch.as_tensor(feature_requires_grad)
    if feature_requires_grad.shape != guard.rows.shape:
        raise ValueError(
            f"feature_requires_grad has shape {list(feature_requires_grad.shape)}; give one flag "
            f"for each of the {guard.rows.shape[0]} features"
        )
    wanted = feature_requires_grad.to(weights.device)[guard.features_of(repaired)] != 0
    return Batch(indices, offsets, torch.where(wanted, weights, weights.detach()), sizes)


def first_occurrences(guard: Guard, repaired: Batch, first_feature_only: bool) -> Tensor:
    """Whether each position is the first of its feature to hold its id."""
    keys, order = guard.joint_ids(repaired, guard.rows.cumsum(0) - guard.rows).sort(stable=True)
    leads = keys.diff(prepend=keys[:1] - 1) != 0
    first = torch.zeros_like(leads).scatter(0, order, leads)
    return first & (guard.features_of(repaired) == 0) if first_feature_only else first
