"""The stores' libraries. csrc/kv/api.cpp describes each function."""

import ctypes
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tbegen.errors import BuildError
from tbegen.kv.files import StoreError
from tbegen.kv.table import KeyValueTable
from tbegen.spec.validation import DTYPES
from tbegen.toolchain.standalone import standalone_library

READ, UPDATE, TRAIN = range(3)
"""What a lookup does to a table; see `Access` in csrc/kv/table.h."""

USAGE_BYTES = 8
"""A saved row starts with the step of its last sighting and its count of sightings."""

_TABLE_STATS = ("rows", "rows_in_memory", "bytes", "hits", "misses", "evicted", "written_back")
_STORE_STATS = ("queue_depth", "queue_bytes", "rocksdb_bytes")


class _Outcome(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int64), ("message", ctypes.c_char * 2048))


def call(library: ctypes.CDLL, name: str, *arguments: Any) -> int:
    """Tensors are passed by address, and must be contiguous and on the CPU."""
    function, outcome = getattr(library, name), _Outcome()
    function.restype = ctypes.c_int64
    result: int = function(ctypes.byref(outcome), *map(_word, arguments))
    if outcome.kind == 2:
        raise MemoryError("a key-value table is out of memory; set max_rows, or use a RocksDBStore")
    if outcome.kind:
        raise (ValueError if outcome.kind == 1 else StoreError)(os.fsdecode(outcome.message))
    return result


def _word(value: Any) -> Any:
    value = value.data_ptr() if isinstance(value, torch.Tensor) else value
    return ctypes.c_int64(value) if isinstance(value, int) else value


def numbers(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _pointer(data: bytearray) -> Any:
    return (ctypes.c_char * len(data)).from_buffer(data)


def rocksdb_library() -> ctypes.CDLL:
    prefixes = [os.environ.get("CONDA_PREFIX"), sys.prefix]
    definitions = {
        "TBEGEN_ROCKSDB_ROOT": os.environ.get("TBEGEN_ROCKSDB_ROOT", ""),
        "TBEGEN_ROCKSDB_HINTS": ";".join(filter(None, prefixes)),
    }
    try:
        return standalone_library("kv_rocksdb", definitions)
    except BuildError as error:
        if "RocksDB was not found" not in str(error):
            raise
    raise BuildError(
        "RocksDBStore needs RocksDB's headers and shared library, which were not found; run "
        "`apt-get install librocksdb-dev` or `conda install -c conda-forge rocksdb`, or point "
        "TBEGEN_ROCKSDB_ROOT at the folder that has its include/ and lib/"
    )


def store_library() -> ctypes.CDLL:
    return standalone_library("kv", {})


class NativeStore:
    """A module's tables. One thread at a time may use them."""

    def __init__(
        self, backing: int, shards: int, threads: int | None, queue_bytes: int, in_background: bool
    ) -> None:
        self._library = store_library()
        options = (shards, threads or 0, queue_bytes, in_background)
        self._handle = call(self._library, "kv_open", backing, *options)
        self.columns: list[Mapping[str, torch.Tensor]] = []

    def __call__(self, name: str, *arguments: Any) -> int:
        return call(self._library, f"kv_{name}", self._handle, *arguments)

    def add_table(
        self, table: KeyValueTable, columns: Mapping[str, torch.Tensor], cache_rows: int
    ) -> None:
        rows = [column.flatten().view(torch.uint8) for column in columns.values()]
        state = torch.cat(rows)[len(rows[0]) :]
        limits = (table.max_age, table.min_count, table.half_life, table.max_rows)
        policy = [table.admit_after, table.candidates, *(limit or 0 for limit in limits)]
        self(
            "add_table",
            *(table.dim, list(DTYPES.values()).index(columns["weight"].dtype)),
            *(len(rows), numbers([len(row) for row in rows]), state, len(state)),
            *(numbers([*policy, table.evict_by == "frequency"]), cache_rows),
        )
        self.columns.append(columns)

    def slab(self, table: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Each slot's id, and the columns. They dangle as soon as `moves` changes."""
        out = numbers([0] * (2 + len(self.columns[table])))
        self("slab", table, out)
        capacity, *addresses = out
        shapes = [torch.zeros(1, dtype=torch.int64, device="cpu"), *self.columns[table].values()]
        with torch.inference_mode(False):
            ids, *columns = (
                torch.frombuffer(_memory(address, capacity * row.nbytes), dtype=row.dtype).view(
                    capacity, *row.shape[1:]
                )
                for address, row in zip(addresses, shapes, strict=True)
            )
        return ids, dict(zip(self.columns[table], columns, strict=True))

    def table_stats(self, table: int) -> dict[str, int]:
        return dict(zip(_TABLE_STATS, self._table_numbers(table), strict=False))

    def generation(self) -> int:
        return self._table_numbers(0)[-1]

    def store_stats(self) -> dict[str, int]:
        out = numbers([0] * len(_STORE_STATS))
        self("store_stats", out)
        return dict(zip(_STORE_STATS, out, strict=True))

    def saved_row_bytes(self, table: int) -> int:
        return USAGE_BYTES + sum(column.nbytes for column in self.columns[table].values())

    def pages(self, table: int, changed_only: bool) -> Iterator[tuple[memoryview, memoryview]]:
        """The ids and the rows of a table. Each page lasts until the next is asked for."""
        out, is_first = numbers([0, 0]), True
        while (count := self("next_page", table, is_first, changed_only, out)) >= 0:
            is_first = False
            if count:
                yield (
                    _memory(out[0], count * 8),
                    _memory(out[1], count * self.saved_row_bytes(table)),
                )

    def deletions(self, table: int) -> memoryview | None:
        """The ids deleted since the last checkpoint, if they are known."""
        return self._listed("deletions", table, 8)

    def sightings(self, table: int) -> memoryview:
        """The id and count of each candidate for admission."""
        return self._listed("sightings", table, 16) or memoryview(b"")

    def restore_rows(self, table: int, ids: bytearray, rows: bytearray) -> None:
        self("restore", table, _pointer(ids), len(ids) // 8, _pointer(rows))

    def restore_deletions(self, table: int, ids: bytearray) -> None:
        self("erase", table, _pointer(ids), len(ids) // 8)

    def restore_sightings(self, table: int, entries: bytearray) -> None:
        self("add_sightings", table, _pointer(entries), len(entries) // 16)

    def _table_numbers(self, table: int) -> list[int]:
        out = numbers([0] * (len(_TABLE_STATS) + 1))
        self("table_stats", table, out)
        return list(out)

    def _listed(self, name: str, table: int, size: int) -> memoryview | None:
        out = numbers([0])
        count = self(name, table, out)
        if count < 0:
            return None
        return _memory(out[0], count * size) if count else memoryview(b"")
