"""Clipping by global norm, for dense, lazy and COO gradients together."""

from collections.abc import Iterable

import torch

from tbegen.runtime import gradient_rules
from tbegen.runtime.gradient import is_lazy


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, and returns the norm before clipping.

    A row that occurs several times in a sparse gradient counts once, with its sum.
    """
    norm_type = float(norm_type)
    if norm_type <= 0:
        raise ValueError(f"norm_type is {norm_type}; use a positive number or inf")
    listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    grads = {p: _summed(p.grad) for p in listed if p.grad is not None}
    values = [grad.values() if grad.is_sparse else grad for grad in grads.values()]
    lazy = list(filter(is_lazy, values))
    norms = gradient_rules.norms(lazy, norm_type, torch.float32)
    norms += [
        torch.linalg.vector_norm(each, norm_type, dtype=_wide(each))
        for each in values
        if each.numel() and not is_lazy(each)
    ]
    if not norms:
        return torch.tensor(0.0)
    norms = [norm.to(norms[0].device) for norm in norms]
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"the gradients' norm is {total.item()}, so they cannot be clipped; skip this step, "
            "or pass error_if_nonfinite=False"
        )
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    gradient_rules.scale_each(lazy, scale.float())
    for parameter, grad in grads.items():
        if grad.is_sparse:
            parameter.grad = (grad * scale.to(grad.device)).to(parameter.dtype)
        elif not is_lazy(grad):
            grad.mul_(scale.to(grad.device))
    return total


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _summed(grad: torch.Tensor) -> torch.Tensor:
    return grad.to(_wide(grad)).coalesce() if grad.is_sparse else grad
