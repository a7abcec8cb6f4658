"""FBGEMM's cache statistics. They are gathered only on request, since the host waits for them."""

from typing import Any

import torch
from torch import Tensor

from tbegen.compat.managed import ManagedRows
from tbegen.engine import Batch
from tbegen.runtime.batch import features_of
from tbegen.runtime.cache_layout import Placement

UVM_STATISTICS = (
    *("calls", "requested_indices", "unique_indices", "unique_misses"),
    *("conflict_unique_misses", "conflict_misses"),
)


class CacheCounts:
    """The flags are `gather_uvm_cache_stats` and the fields of `RecordCacheMetrics`."""

    def __init__(self, features: int, gathers: bool, counts: bool, by_feature: bool) -> None:
        self.is_on, self.by_feature = gathers or counts or by_feature, by_feature
        self._gathers, self._counts = gathers, counts
        self.total, self.last = [0] * len(UVM_STATISTICS), [0] * len(UVM_STATISTICS)
        self.misses = [0, 0]
        """The batches that had any, and the rows."""
        self.feature_misses = [0] * features

    def add(self, ids: int, distinct: int, misses: dict[int, int]) -> None:
        """`misses` is by feature, or has one entry unless `by_feature`."""
        missed = sum(misses.values())
        if self._gathers:
            self.last = [1, ids, distinct, missed, 0, 0]  # every row finds a slot
            self.total = [sum(pair) for pair in zip(self.total, self.last, strict=True)]
        if self._counts:
            self.misses = [self.misses[0] + (missed > 0), self.misses[1] + missed]
        if self.by_feature:
            for feature, count in misses.items():
                self.feature_misses[feature] += count


class CountedRows(ManagedRows):
    """As in FBGEMM, a batch is counted when it is prefetched, or else when it is looked up."""

    def __init__(self, counts: CacheCounts, *args: Any) -> None:
        super().__init__(*args)
        self._counts = counts
        self._counted_ahead = 0

    def lookup(self, batch: Batch, ticket: int = 0) -> Tensor:
        if self._counted_ahead:
            self._counted_ahead -= 1
        elif self._is_counting():
            self._count(batch)
        return super().lookup(batch, ticket)

    def prefetch(self, batch: Batch) -> None:
        if self._is_counting():
            self._count(batch)
            self._counted_ahead += 1
        else:
            super().prefetch(batch)

    def _is_counting(self) -> bool:
        if not (self._counts.is_on and Placement.CACHED in self.placements):
            return False
        return not (self.storage.step.is_cuda and torch.cuda.is_current_stream_capturing())

    def _count(self, batch: Batch) -> None:
        """Brings the rows in by lookups, whose misses the cache counts."""
        tables, table_of = self.storage.tables, self.storage.feature_table_map
        cached = [f for f, t in enumerate(table_of) if self.placements[t] is Placement.CACHED]
        ids, features = batch.indices, features_of(batch, len(table_of))
        self.make_room(len(ids))
        misses = {}
        for feature in cached if self._counts.by_feature else [-1]:
            own = ids if feature < 0 else ids.where(features == feature, -1)
            before = self.cache.stats()["device_misses"]
            super().lookup(batch._replace(indices=own, per_sample_weights=None))
            misses[feature] = self.cache.stats()["device_misses"] - before
        owners, distinct = features.new_tensor(table_of)[features], 0
        for table in {table_of[feature] for feature in cached}:
            distinct += len(
                ids[(owners == table) & (ids >= 0) & (ids < tables[table].rows)].unique()
            )
        self._counts.add(len(ids), distinct, misses)
