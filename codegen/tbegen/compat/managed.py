"""What FBGEMM and TorchRec call managed memory: tables on the host, some behind a device cache."""

import collections
import math
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs
import torch
from torch import Tensor

from tbegen import forks
from tbegen.compiler import Plan
from tbegen.engine import Batch, Lookup, Step, Storage
from tbegen.errors import SpecError
from tbegen.runtime import TableGroup, memory, target_for, torch_private
from tbegen.runtime.cache import CachedRows
from tbegen.runtime.cache_binding import host_tensors
from tbegen.runtime.cache_layout import MAX_SLOTS, Layout, Placement, record_bytes

_Group = TypeVar("_Group", bound=TableGroup)
_WAYS = 32
_HEADROOM = 1.25
"""So that batches of varying lengths seldom make a pool grow again."""
_SMALL = 1 << 20
"""Below this, `memory.allocate` takes from malloc."""


@attrs.frozen
class CacheSize:
    """FBGEMM's three arguments."""

    load_factor: float = 0.2
    sets: int = 0
    reserved_memory: float = 0.0

    def __attrs_post_init__(self) -> None:
        if not 0 < self.load_factor < math.inf and self.sets <= 0:
            raise SpecError(f"cache_load_factor is {self.load_factor}; use a share above 0")

    def slots(self, plan: Plan, rows: dict[int, int], device: torch.device) -> dict[int, int]:
        """For each width, given the rows of its cached tables."""
        whole = sum(count * record_bytes(plan, dim) for dim, count in rows.items())
        if self.sets > 0:
            share = self.sets * _WAYS / max(sum(rows.values()), 1)
        else:  # half is left for the steps, and for a pool that must grow
            room = (_free_bytes(device) - self.reserved_memory) / 2
            share = min(self.load_factor, room / max(whole, 1))
        return {dim: max(min(round(n * share), n, MAX_SLOTS), 1) for dim, n in rows.items()}


def is_available(backend: str, device: torch.device) -> bool:
    """Only the CUDA kernels tell host memory from the device's."""
    return backend != "reference" and device.type != "meta" and target_for(backend, device) != "cpu"


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # the emulator's device is the host
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + unused)


def allocate_on_host(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On pages of its own, since CUDA refuses to pin one twice. It has a version counter."""
    size = math.prod(shape) * dtype.itemsize
    with torch.inference_mode(False):
        if not 0 < size < _SMALL:
            return memory.allocate(shape, dtype, torch.device("cpu"))
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype).view(shape)


class ManagedRows:
    """An `Engine` over a cache that grows rather than refuse a step.

    FBGEMM reads rows that find no slot from the host, so no cache is too small for it. Here a pool
    keeps a slot for each id of the longest step so far, which the host knows without waiting.
    """

    def __init__(
        self, plan: Plan, storage: Storage, placements: Sequence[Placement], size: CacheSize
    ) -> None:
        self.plan, self.storage, self.placements = plan, storage, placements
        self._rows: dict[int, int] = collections.defaultdict(int)
        for table, placement in zip(storage.tables, placements, strict=True):
            if placement is Placement.CACHED:
                self._rows[table.dim] += table.rows
        self._lock = forks.new_lock()
        self._was_captured = False
        self._kept: Exception | None = None
        """What an outgrown cache had yet to report."""
        self.cache = self._open(size.slots(plan, self._rows, storage.step.device))

    def lookup(self, batch: Batch, ticket: int = 0) -> Tensor:
        with self._lock:
            self.make_room(len(batch.indices))
            self._raise_kept()
            return self.cache.lookup(batch, ticket)

    def winners(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with self._lock:
            self.make_room(len(batch.indices))
            return self.cache.winners(batch)

    def sample_weight_gradient(self, batch: Batch, grad: Tensor) -> Tensor:
        with self._lock:
            self.make_room(len(batch.indices))
            return self.cache.sample_weight_gradient(batch, grad)

    def update(self, lookups: Sequence[Lookup], step: Step) -> None:
        with self._lock:
            self.make_room(sum(len(lookup.batch.indices) for lookup in lookups))
            self.cache.update(lookups, step)

    def prefetch(self, batch: Batch) -> None:
        with self._lock:
            self.make_room(len(batch.indices))
            self.cache.prefetch(batch)

    def follow(self) -> None:
        with self._lock:
            self.cache.follow()

    def wait(self) -> None:
        with self._lock:
            self._raise_kept()
            self.cache.wait()

    def empty(self) -> None:
        """Write changed rows back, and forget all rows."""
        with self._lock:
            self.cache.follow()
            with torch_private.without_subclasses():
                torch_private.increment_versions(host_tensors(self.storage, self.placements))
            self.cache.follow()

    def make_room(self, ids: int) -> None:
        # A graph holds the pools' addresses. After a capture, the cache refuses what cannot fit.
        if self.storage.step.is_cuda and torch.cuda.is_current_stream_capturing():
            self._was_captured = True
        old, slots = self.cache, self.cache.layout.slots
        short = [dim for dim, rows in self._rows.items() if slots[dim] < min(ids, rows)]
        if short and not self._was_captured:
            wanted = min(math.ceil(ids * _HEADROOM), MAX_SLOTS)
            old.follow()
            self.cache = self._open(slots | {dim: min(wanted, self._rows[dim]) for dim in short})
            try:
                old.wait()
            except (FloatingPointError, IndexError, ValueError) as error:
                self._kept = self._kept or error

    def _open(self, slots: dict[int, int]) -> CachedRows:
        storage = self.storage
        layout = Layout(self.plan, storage.tables, storage.feature_table_map, 0, self.placements)
        layout.slots = slots
        return CachedRows(self.plan, storage, layout)

    def _raise_kept(self) -> None:
        error, self._kept = self._kept, None
        if error is not None:
            raise error


def group_for(
    make_group: Callable[..., _Group],
    placements: Sequence[Placement],
    size: CacheSize,
    make_rows: Callable[..., ManagedRows] = ManagedRows,
) -> _Group:
    """`make_group` takes the group's `rows`. The cache is sized and made on first use."""
    if all(placement is Placement.DEVICE for placement in placements):
        return make_group(None)
    group = make_group(lambda: make_rows(weak.plan, weak.storage, placements, size))
    weak: TableGroup = weakref.proxy(group)
    return group


def rows_of(group: TableGroup) -> ManagedRows | None:
    engine = group.build() if group.has_own_rows else None
    return engine if isinstance(engine, ManagedRows) else None
