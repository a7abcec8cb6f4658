"""Applies a bounds-check mode around a lookup that skips and counts the ids it cannot serve."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from tbegen.compat.fbgemm import bounds, placement
from tbegen.compat.fbgemm.enums import BoundsCheckMode
from tbegen.engine import Batch
from tbegen.runtime import memory
from tbegen.runtime.batch import features_of


def scaled(batch: Batch, factors: Tensor) -> Batch:
    """With each id's weight multiplied by its factor."""
    indices, offsets, weights, sizes = batch
    return Batch(indices, offsets, factors if weights is None else weights * factors, sizes)


class Guard:
    """`rows` has the number of rows for each feature. `skipped` is the lookup's running count."""

    def __init__(
        self, mode: BoundsCheckMode, pooling: str, rows: Tensor, warning: Tensor, backend: str
    ) -> None:
        self.mode, self.pooling, self.rows, self.warning = mode, pooling, rows, warning
        with torch.inference_mode(False):
            self.skipped = memory.new_counter(0, rows.device)
        self.reports_at_once = rows.is_cpu and not placement.runs_cuda_kernels(backend, rows.device)

    def look_up(self, lookup: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        if self.reports_at_once and not torch.compiler.is_compiling():
            # A lookup changes nothing, so the kernel's own checks can stand in for the pass.
            before = self.skipped.item()
            with contextlib.suppress(ValueError):
                output = lookup(batch)
                if self.skipped.item() == before:
                    self.warning.zero_()
                    return output
        elif self.mode == BoundsCheckMode.NONE and self.pooling != "mean":
            return lookup(batch)
        return lookup(self.repaired(batch))

    def checked(self, batch: Batch) -> bounds.Checked:
        return bounds.check(self.mode, batch, self.rows, self.warning)

    def repaired(self, batch: Batch) -> Batch:
        indices, offsets, lengths = self.checked(batch)
        repaired = Batch(indices, offsets, batch.per_sample_weights, batch.batch_sizes)
        if self.pooling != "mean" or not lengths.shape[0]:
            return repaired
        # A pruned id counts in FBGEMM's mean, and a skipped one does not count in the kernel's.
        so_far = torch.nn.functional.pad((indices != bounds.PRUNED).cumsum(0), (1, 0))
        shares = so_far[offsets].diff().float() / lengths.clamp(min=1)
        positions = torch.arange(indices.shape[0], device=indices.device)
        return scaled(repaired, shares[torch.bucketize(positions, offsets[1:], right=True)])

    def features_of(self, repaired: Batch) -> Tensor:
        return features_of(repaired, self.rows.shape[0])

    def joint_ids(self, repaired: Batch, first_rows: Tensor) -> Tensor:
        """Ids into the tables laid end to end, where each feature's begins at `first_rows`."""
        features, ids = self.features_of(repaired), repaired.indices
        exists = (ids != bounds.PRUNED) & (self.rows[features] > 0)
        return torch.where(exists, ids + first_rows[features], bounds.PRUNED)
