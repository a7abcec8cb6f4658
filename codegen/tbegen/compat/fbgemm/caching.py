"""The methods with which FBGEMM drives and observes the fused class's cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tbegen.compat import managed
from tbegen.compat.fbgemm.cache_counts import UVM_STATISTICS
from tbegen.compat.fbgemm.fused import FusedTables
from tbegen.compat.fbgemm.lookups import FusedLookups
from tbegen.runtime import make_batch
from tbegen.runtime.cache_layout import Placement
from tbegen.runtime.compiling import uncompiled


class CachingTables(FusedTables):
    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Start to bring a coming batch's rows into the cache, which orders streams itself."""
        if Placement.CACHED in self._flat.placements:
            self._prefetch(indices, offsets, batch_size_per_feature_per_rank)

    def reset_cache_states(self) -> None:
        """Empty the cache. Unlike FBGEMM, write its changed rows back first."""
        if rows := self._managed_rows():
            rows.empty()

    def get_cache_miss_counter(self) -> Tensor:
        """The batches that missed any row, and the distinct rows that they missed."""
        return torch.tensor(self._options.cache_counts.misses)

    def get_table_wise_cache_miss(self) -> Tensor:
        return torch.tensor(self._options.cache_counts.feature_misses)

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """In the order of FBGEMM's `UVMCacheStatsIndex`. The local ones are the last batch's."""
        counts = self._options.cache_counts
        return torch.tensor(counts.last if use_local_cache else counts.total)

    def reset_cache_miss_counter(self) -> None:
        self._options.cache_counts.misses = [0, 0]

    def reset_uvm_cache_stats(self) -> None:
        counts = self._options.cache_counts
        counts.total, counts.last = [0] * len(UVM_STATISTICS), [0] * len(UVM_STATISTICS)

    def print_cache_miss_counter(self) -> None:
        self.log(f"cache_miss_counter={self.get_cache_miss_counter().tolist()}")

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        values = self.get_uvm_cache_stats(use_local_cache).tolist()
        self.log(f"uvm_cache_stats={dict(zip(UVM_STATISTICS, values, strict=True))}")

    @uncompiled
    def _prefetch(
        self, indices: Tensor, offsets: Tensor, sizes: Sequence[Sequence[int]] | None
    ) -> None:
        features = len(self.feature_table_map)
        batch = make_batch(indices, offsets, None, sizes, features, self._flat.device)
        assert isinstance(self._lookups, FusedLookups)
        if self._options.cache_counts.is_on:  # counting looks the batch up
            batch = self._lookups.guard.repaired(batch)
        if rows := self._managed_rows():
            rows.prefetch(batch)

    def _managed_rows(self) -> managed.ManagedRows | None:
        self._follow()
        lookups = self._lookups
        return managed.rows_of(lookups.group) if isinstance(lookups, FusedLookups) else None
