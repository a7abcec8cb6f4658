"""How rows travel from their owners and are added up, and how their gradients travel back."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist


def _all_to_all(
    tensor: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> torch.Tensor:
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, group)
    return result


class _SendRows(torch.autograd.Function):
    """From owners to the ranks that asked. Backward averages over ranks, as DDP does."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> torch.Tensor:
        ctx.way_back = (received, sent, group)
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _all_to_all(grad, *ctx.way_back).div_(ctx.way_back[2].size()), None, None, None


class _ReturnWeightGradient(torch.autograd.Function):
    """Links the weights that arrived with the ids to those that this rank sent."""

    @staticmethod
    def forward(
        ctx: Any,
        own: torch.Tensor,
        arrived: torch.Tensor,
        sent: list[int],
        received: list[int],
        group: dist.ProcessGroup,
    ) -> torch.Tensor:
        ctx.way_back = (received, sent, group)
        return arrived.view_as(arrived)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Undoes the average: like any activation's, this is the gradient of the rank's own loss.
        own = _all_to_all(grad, *ctx.way_back).mul_(ctx.way_back[2].size())
        return own, None, None, None, None


class _AddUp(torch.autograd.Function):
    """Adds the owners' `[batch size, dim]` sums into their features' columns, in rank order."""

    @staticmethod
    def forward(
        ctx: Any, sums: torch.Tensor, size: int, dims: list[int], features: list[int]
    ) -> torch.Tensor:
        ctx.dims, ctx.features, ctx.length = dims, features, len(sums)
        output = sums.new_zeros(size, sum(dims))
        for columns, part in _matching(output, sums, dims, features):
            columns.add_(part)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        result = grad.new_empty(ctx.length)
        for columns, part in _matching(grad, result, ctx.dims, ctx.features):
            part.copy_(columns)
        return result, None, None, None


def _matching(
    pooled: torch.Tensor, flat: torch.Tensor, dims: list[int], features: list[int]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    columns = pooled.split(dims, 1)
    parts = flat.split([columns[feature].numel() for feature in features])
    for feature, part in zip(features, parts, strict=True):
        yield columns[feature], part.view(columns[feature].shape)


send_rows: Callable[..., torch.Tensor] = _SendRows.apply
return_weight_gradient: Callable[..., torch.Tensor] = _ReturnWeightGradient.apply
add_up: Callable[..., torch.Tensor] = _AddUp.apply
