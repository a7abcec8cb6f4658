"""How a budget of device memory is shared between tables."""

import bisect
import collections
import enum
from collections.abc import Mapping, Sequence

from tbegen.compiler import Plan
from tbegen.spec import Table
from tbegen.spec.state import PerElement

MAX_SLOTS = 2**31 - 1
_WHOLE_BELOW = 4
"""A table stays whole if its share would hold it so many times over."""


class Placement(enum.Enum):
    DEVICE = "device"
    CACHED = "cached"
    HOST = "host"
    """Kernels reach each row across the bus."""


def record_bytes(plan: Plan, dim: int) -> int:
    """Of a row's weight and optimizer state."""
    return dim * plan.signature.dtype.itemsize + sum(
        state.dtype.itemsize * (dim if isinstance(state, PerElement) else 1)
        for state in plan.states.values()
    )


class Layout:
    """Where each table is, and how many slots the cached tables of each width share.

    Every feature is entitled to as many rows as any other, up to its table's, and the level rises
    until the budget is spent. Without `placements`, small tables stay on the device and count
    against the budget. With them, the budget is for the cached tables alone.
    """

    def __init__(
        self,
        plan: Plan,
        tables: Sequence[Table],
        features: Sequence[int],
        budget: int,
        placements: Sequence[Placement] | None = None,
    ) -> None:
        readers = collections.Counter(features)
        self._chooses = placements is None
        self._rows = [table.rows for table in tables]
        self._weights = [max(readers[t], 1) for t in range(len(tables))]
        self._unit = sum(self._weights)  # so fine that a level adds at most one slot
        self._records = {table.dim: record_bytes(plan, table.dim) for table in tables}
        self._by_width: dict[int, list[int]] = {}
        for t, table in enumerate(tables):
            if placements is None or placements[t] is Placement.CACHED:
                self._by_width.setdefault(table.dim, []).append(t)
        self._levels = range(max(self._rows) * self._unit * _WHOLE_BELOW + 1)
        self._level = bisect.bisect(self._levels, budget, key=self._cost) - 1

        pools = self._pools(self._level)
        self.slots = {dim: min(slots, MAX_SLOTS) for dim, (slots, _) in pools.items()}
        """By width."""
        cached = {t for _, members in pools.values() for t in members}
        self.placements = placements or [
            Placement.CACHED if t in cached else Placement.DEVICE for t in range(len(tables))
        ]

    def budget_for(self, needs: Mapping[int, int]) -> int:
        """A size from which on each width has so many slots, and none has fewer than now."""
        needs = {dim: max(slots, needs.get(dim, 0)) for dim, slots in self.slots.items()}

        def suffices(level: int) -> bool:
            return all(slots >= needs[dim] for dim, (slots, _) in self._pools(level).items())

        # A pool grows with the level, except where a table leaves it to stay whole.
        enough = min(max(needs.values()) * self._unit * _WHOLE_BELOW, self._levels[-1])
        leavings = {self._leaves_at(t) for members in self._by_width.values() for t in members}
        starts = sorted(level for level in leavings if self._level < level < enough)
        for start in reversed([self._level, *starts]):
            if not suffices(start):
                return self._cost(bisect.bisect(self._levels, False, start, enough, key=suffices))
            enough = start
        return self._cost(enough)

    def _leaves_at(self, table: int) -> int:
        return -(-self._rows[table] * self._unit * _WHOLE_BELOW // self._weights[table])

    def _slots(self, members: Sequence[int], level: int) -> int:
        unit = self._unit
        return sum(min(self._rows[t] * unit, level * self._weights[t]) for t in members) // unit

    def _cost(self, level: int) -> int:
        widths = self._by_width.items()
        return sum(self._slots(members, level) * self._records[dim] for dim, members in widths)

    def _pools(self, level: int) -> dict[int, tuple[int, list[int]]]:
        """The slots and the tables of each width that has a cached table."""
        pools = {}
        for dim, members in self._by_width.items():
            cached = [t for t in members if not self._chooses or level < self._leaves_at(t)]
            slots = self._slots(cached, level)
            if not self._chooses or slots < sum(self._rows[t] for t in cached):
                pools[dim] = slots, cached
        return pools
