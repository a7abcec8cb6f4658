"""Applies a bounds-check mode around a lookup that skips and counts the ids it cannot serve."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from tbegen.compat.fbgemm import bounds
from tbegen.compat.fbgemm.enums import BoundsCheckMode, PoolingMode
from tbegen.runtime import make_batch


class Request(NamedTuple):
    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    sizes: bounds.BatchSizes

    def scaled(self, factors: Tensor) -> "Request":
        """With each id's weight multiplied by its factor."""
        weights = factors if self.per_sample_weights is None else self.per_sample_weights * factors
        return Request(self.indices, self.offsets, weights, self.sizes)


@attrs.frozen(eq=False)
class Guard:
    mode: BoundsCheckMode
    pooling: PoolingMode
    rows: Tensor
    """The number of rows for each feature."""
    warning: Tensor
    skipped: Tensor
    """The lookup's running count."""
    reports_at_once: bool

    def look_up(self, lookup: Callable[[Request], Tensor], request: Request) -> Tensor:
        if self.reports_at_once and not torch.compiler.is_compiling():
            # A lookup changes nothing, so the kernel's own checks can stand in for the pass.
            before = self.skipped.item()
            with contextlib.suppress(ValueError):
                output = lookup(request)
                if self.skipped.item() == before:
                    self.warning.zero_()
                    return output
        elif self.mode == BoundsCheckMode.NONE and self.pooling != PoolingMode.MEAN:
            return lookup(request)
        return lookup(self.repaired(request))

    def checked(self, request: Request) -> bounds.Checked:
        make_batch(*request, self.rows.shape[0], self.rows.device)
        indices, offsets, weights, sizes = request
        if weights is not None and weights.shape != indices.shape:
            raise ValueError(
                f"per_sample_weights has shape {list(weights.shape)}; use {list(indices.shape)}, "
                "one for each of indices"
            )
        return bounds.check(self.mode, indices, offsets, self.rows, sizes, self.warning)

    def repaired(self, request: Request) -> Request:
        indices, offsets, lengths = self.checked(request)
        repaired = Request(indices, offsets, request.per_sample_weights, request.sizes)
        if self.pooling != PoolingMode.MEAN or not lengths.shape[0]:
            return repaired
        # A pruned id counts in FBGEMM's mean, and a skipped one does not count in the kernel's.
        so_far = torch.nn.functional.pad((indices != bounds.PRUNED).cumsum(0), (1, 0))
        shares = so_far[offsets].diff().float() / lengths.clamp(min=1)
        positions = torch.arange(indices.shape[0], device=indices.device)
        return repaired.scaled(shares[torch.bucketize(positions, offsets[1:], right=True)])

    def features_of(self, repaired: Request) -> Tensor:
        features = self.rows.shape[0]
        return bounds.features_of(repaired.indices, repaired.offsets, features, repaired.sizes)

    def joint_ids(self, repaired: Request, first_rows: Tensor) -> Tensor:
        """Ids into the tables laid end to end, where each feature's begins at `first_rows`."""
        features, ids = self.features_of(repaired), repaired.indices
        exists = (ids != bounds.PRUNED) & (self.rows[features] > 0)
        return torch.where(exists, ids + first_rows[features], bounds.PRUNED)
