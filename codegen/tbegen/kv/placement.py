"""Brings the kernels and the rows together: in place on the CPU, or staged in device memory."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch

from tbegen.compiler import Plan
from tbegen.engine import Batch, Engine, Storage
from tbegen.kv.native import NativeStore
from tbegen.runtime import TableGroup, memory


class Placed(NamedTuple):
    """A batch whose ids have slots."""

    batch: Batch
    slots: torch.Tensor
    offsets: torch.Tensor
    """On the CPU, like `slots`."""
    first_bags: Sequence[int]
    """Of each feature, and then the number of bags."""


Slab = tuple[torch.Tensor, dict[str, torch.Tensor]]


class InPlace:
    """`blank` gives the names, the features and the counters."""

    def __init__(self, plan: Plan, blank: Storage, backend: str, store: NativeStore) -> None:
        self._plan, self._blank, self._backend, self._store = plan, blank, backend, store
        self._moves = -1
        self._slabs: list[Slab] = []
        self._engine: TableGroup | None = None

    def prepare(self, lookups: Sequence[Placed], to_update: bool) -> tuple[Engine, list[Batch]]:
        """An engine, and the batches in terms of its rows."""
        if self._follow_slabs() or self._engine is None:
            self._engine = self._bind(self._slabs)
        return self._engine.build(), [one.batch._replace(indices=one.slots) for one in lookups]

    def finish_update(self) -> None:
        """Returns when the store's rows hold the update."""
        if self._engine is not None:
            self._engine.wait()

    def _follow_slabs(self) -> bool:
        moves = self._store("moves")
        if moves == self._moves:
            return False
        self._slabs = [self._store.slab(table) for table in range(len(self._blank.tables))]
        self._moves = moves
        return True

    def _bind(self, slabs: Sequence[Slab]) -> TableGroup:
        tables = zip(self._blank.tables, slabs, strict=True)
        storage = attrs.evolve(
            self._blank,
            tables=[attrs.evolve(table, rows=len(ids)) for table, (ids, _) in tables],
            weights=[columns["weight"] for _, columns in slabs],
            states=[{name: columns[name] for name in self._plan.states} for _, columns in slabs],
            row_ids=[ids for ids, _ in slabs],
        )
        return TableGroup(self._plan, storage, self._backend)


class Staged(InPlace):
    """Copies a call's distinct rows to the device, and after an update back again."""

    def __init__(self, plan: Plan, blank: Storage, backend: str, store: NativeStore) -> None:
        super().__init__(plan, blank, backend, store)
        self._stages = [self._new_stage(table, 1) for table in range(len(blank.tables))]
        self._updated: list[torch.Tensor] = []

    def prepare(self, lookups: Sequence[Placed], to_update: bool) -> tuple[Engine, list[Batch]]:
        self._follow_slabs()
        rows = [one.slots.clone() for one in lookups]
        distinct = [_renumber(parts) for parts in self._by_table(lookups, rows)]
        for table, slots in enumerate(distinct):
            if len(slots) > len(self._stages[table][0]):
                self._engine = None
                self._stages[table] = self._new_stage(table, 1 << len(slots).bit_length())
            (ids, columns), (staged_ids, staged) = self._slabs[table], self._stages[table]
            for name in columns if to_update else ["weight"]:
                staged[name][: len(slots)] = columns[name].index_select(0, slots)
            if to_update:
                staged_ids[: len(slots)] = ids.index_select(0, slots)
        self._engine = self._engine or self._bind(self._stages)
        engine, device = self._engine.build(), self._blank.step.device
        self._updated = distinct if to_update else []
        pairs = zip(lookups, rows, strict=True)
        return engine, [one.batch._replace(indices=ids.to(device)) for one, ids in pairs]

    def finish_update(self) -> None:
        super().finish_update()
        for slots, (_, columns), (_, staged) in zip(
            self._updated, self._slabs, self._stages, strict=False
        ):
            for name, column in columns.items():
                column.index_copy_(0, slots, staged[name][: len(slots)].cpu())
        self._updated = []

    def _by_table(
        self, lookups: Sequence[Placed], rows: Sequence[torch.Tensor]
    ) -> list[list[torch.Tensor]]:
        parts: list[list[torch.Tensor]] = [[] for _ in self._blank.tables]
        for one, ids in zip(lookups, rows, strict=True):
            features = ids.split(one.offsets[list(one.first_bags)].diff().tolist())
            for table, part in zip(self._blank.feature_table_map, features, strict=True):
                parts[table].append(part)
        return parts

    def _new_stage(self, table: int, rows: int) -> Slab:
        device = self._blank.step.device
        with torch.inference_mode(False):
            return torch.zeros(rows, dtype=torch.int64, device=device), {
                name: memory.allocate((rows, *row.shape[1:]), row.dtype, device)
                for name, row in self._store.columns[table].items()
            }


def _renumber(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Replaces each slot by its place among the distinct ones, and returns those."""
    if not parts:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    distinct, places = torch.cat(list(parts)).unique(return_inverse=True)
    for part, numbers in zip(parts, places.split([len(part) for part in parts]), strict=True):
        part.copy_(numbers)
    slots: torch.Tensor = distinct.long()
    return slots
