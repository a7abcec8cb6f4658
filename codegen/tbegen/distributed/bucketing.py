"""Checks one rank's batch and sorts its ids by the rank that owns them. Nothing is sent here."""

import itertools
from collections.abc import Sequence

import attrs
import torch

from tbegen.engine import Batch
from tbegen.runtime.batch import bag_lengths
from tbegen.runtime.native import padding_rows
from tbegen.spec import Table


@attrs.frozen(eq=False)
class Buckets:
    """A batch's ids, less padding and skipped ones, ordered by owner, feature and bag."""

    batch_size: int
    positions: torch.Tensor
    """Where each id stands in `indices`."""
    local_ids: torch.Tensor
    lengths: torch.Tensor
    """`[slots, batch_size]`: how many ids of each bag go to each slot."""
    counts: list[int]
    """How many ids go to each rank."""
    skipped: torch.Tensor


class Ownership:
    """Which ranks hold rows of which features' tables. Each such pair is a slot."""

    def __init__(
        self,
        tables: Sequence[Table],
        row_cuts: Sequence[Sequence[int]],
        skips_bad_ids: bool,
        device: torch.device,
    ) -> None:
        """`tables` and `row_cuts` have an entry for each feature."""
        self.tables = tables
        self.device = device
        self._skips_bad_ids = skips_bad_ids
        # A rank that owns no rows still gets a feature, so that every rank does the same work.
        self.features_of = [
            [f for f, cuts in enumerate(row_cuts) if cuts[rank] < cuts[rank + 1]] or [0]
            for rank in range(len(row_cuts[0]) - 1)
        ]
        slots = [(rank, f) for rank, features in enumerate(self.features_of) for f in features]
        self.slot_features = [feature for _, feature in slots]
        # An id's key is its row in all the features' tables laid end to end.
        bases = list(itertools.accumulate((table.rows for table in tables), initial=0))
        ranges = sorted(
            (bases[f] + row_cuts[f][rank], slot)
            for slot, (rank, f) in enumerate(slots)
            if row_cuts[f][rank] < row_cuts[f][rank + 1]
        )
        ranges.append((bases[-1], len(slots)))  # the key and slot of ids that go nowhere
        self._nowhere = bases[-1]
        self._first_keys = self._tensor([key for key, _ in ranges])
        self._slots = self._tensor([slot for _, slot in ranges]).int()
        self._slot_ranks = self._tensor([rank for rank, _ in slots])
        self._bases = self._tensor(bases[:-1])
        self._rows = self._tensor([table.rows for table in tables])
        padding = padding_rows(tables)
        self._padding = self._tensor(padding) if max(padding) >= 0 else None

    def bucket(self, batch: Batch) -> Buckets:
        ids, lengths = batch.indices.long(), bag_lengths(batch)
        size, slots = len(lengths) // len(self.tables), len(self.slot_features)
        bags = torch.repeat_interleave(lengths, output_size=len(ids))
        features = bags // max(size, 1)
        dropped = (ids < 0) | (ids >= self._rows[features])
        skipped = dropped.sum()
        if not self._skips_bad_ids and skipped:
            position = int(dropped.nonzero()[0])
            table = self.tables[int(features[position])]
            raise IndexError(
                f"id {int(ids[position])} at position {position} of indices is out of range for "
                f"table {table.name!r}, which has {table.rows} rows; correct the id, or pass "
                'on_bad_index="skip" to leave such ids out'
            )
        if self._padding is not None:
            dropped |= ids == self._padding[features]
        keys = (ids + self._bases[features]).masked_fill_(dropped, self._nowhere)
        ranges = torch.searchsorted(self._first_keys, keys, right=True) - 1
        slot_of = self._slots[ranges]
        cells = (slot_of - features) * size + bags
        per_bag = torch.bincount(cells, minlength=(slots + 1) * size).view(slots + 1, size)[:-1]
        per_rank = per_bag.new_zeros(len(self.features_of))
        counts = per_rank.index_add_(0, self._slot_ranks, per_bag.sum(1)).tolist()
        positions = torch.argsort(slot_of, stable=True)[: sum(counts)]
        local_ids = (keys - self._first_keys[ranges]).int()[positions]
        return Buckets(size, positions, local_ids, per_bag.int(), counts, skipped)

    def _tensor(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)
