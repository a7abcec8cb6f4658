"""Times reads and writes of the key-value stores, with no kernels, beside std::unordered_map."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import attrs
import torch

from tbegen.benchmark import timing
from tbegen.benchmark.batches import make_batches
from tbegen.benchmark.groups import MachineOptions, TimingOptions
from tbegen.benchmark.options import option
from tbegen.benchmark.peak import Peak
from tbegen.benchmark.results import Disagreement, Measurement, Recorder
from tbegen.benchmark.workloads import Workload
from tbegen.kv import DramStore, KeyValueEmbedding, KeyValueTable, RocksDBStore, files, native
from tbegen.optim import SGD
from tbegen.runtime import memory
from tbegen.spec.validation import MAX_DIM
from tbegen.toolchain.standalone import standalone_ops

Name = Literal["dram", "unordered_map", "rocksdb"]

FILL_BYTES = 4 << 20
_CPU = torch.device("cpu")


@attrs.frozen
class LoadOptions:
    key_space: int = option(1_000_000, "how many ids have a row at the start", low=1)
    dim: int = option(128, "floats a row", low=1, high=MAX_DIM)
    batch_size: int = option(4096, "bags a batch", low=1)
    bag_size: int = option(10, "ids a bag", low=1)
    skew: float = option(0.0, "rank r has a probability in r^-skew; 0 is uniform", low=0, high=10)
    hit_rate: float = option(1.0, "the share of ids that have a row; others are new", low=0, high=1)


@attrs.frozen
class StoreOptions:
    stores: tuple[Name, ...] = option(("dram", "unordered_map"), "ratios are to the first")
    shards: int = option(4, "of the index", low=1, high=1024)
    threads: int | None = option(None, "torch's threads, if not its default", low=1, high=1024)
    enable_async_update: bool = option(False, "RocksDB is written by a background thread")
    cache_rows: int = option(100_000, "in front of RocksDB", low=0, high=2**31 - 1)
    direct_io: bool = option(False, "RocksDB bypasses the system's page cache")
    folder: Path | None = option(None, "where RocksDB's temporary folder goes")


@attrs.frozen
class Config:
    load: LoadOptions
    stores: StoreOptions
    timing: TimingOptions


def scattered(ranks: torch.Tensor) -> torch.Tensor:
    """Distinct ids all over int64, in no regular pattern that would flatter a hash function."""
    ids = ranks * -0x61C8864680B583EB
    return (ids ^ (ids >> 32 & 0xFFFFFFFF)) * -0x40A7B892E31B1A47


def resident_bytes() -> float:
    return Peak(_CPU).total() * 1e6


@contextlib.contextmanager
def temporary_folder(parent: Path | None) -> Iterator[Path]:
    with files.explained(f"make a folder in {parent}", "name one that you can write to"):
        folder = tempfile.TemporaryDirectory(prefix="tbegen-bench-", dir=parent)
    with folder as name:
        yield Path(name)


class _UnorderedMap:
    """A map of vectors. Threads share its reads, and an id that it lacks reads as zeros."""

    def __init__(self, dim: int) -> None:
        self._ops = standalone_ops("kv_baseline", {})
        self._map = native.call(self._ops.open, dim)

    def read(self, table: int, ids: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
        native.call(self._ops.read, self._map, ids, out)
        return out

    def write(self, table: int, ids: torch.Tensor, rows: torch.Tensor) -> None:
        native.call(self._ops.write, self._map, ids, rows)

    def flush(self) -> None:
        """Nothing is ever pending."""

    def close(self) -> None:
        native.call(self._ops.close, self._map)


def run(config: Config, recorder: Recorder) -> None:
    load, options = config.load, config.timing
    with MachineOptions(threads=config.stores.threads).applied(), contextlib.ExitStack() as stack:
        recorder.fact("threads", torch.get_num_threads())
        stores = {name: _open(name, config, stack) for name in dict.fromkeys(config.stores.stores)}
        overheads = {name: _fill(stores[name], load) for name in recorder.track(list(stores))}
        batches = _ranks(load, options.warmup + options.batches, options.seed)
        size = load.key_space + sum(map(len, batches))
        versions = {
            name: torch.where(torch.arange(size) < load.key_space, 0, -1) for name in stores
        }
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in stores}
        drains = {}
        found = memory.allocate((len(batches[0]), load.dim), torch.float32, _CPU)
        turns = timing.in_turn(list(stores), range(len(batches)), options.batches_per_turn)
        with timing.no_collections():
            for name, index in turns:
                store, ranks = stores[name], batches[index]
                ids, rows = scattered(ranks), _values(ranks, torch.tensor(index + 1), load.dim)
                marks = [time.perf_counter()]
                store.read(0, ids, out=found)
                marks.append(time.perf_counter())
                store.write(0, ids, rows)
                marks.append(time.perf_counter())
                if index == len(batches) - 1:
                    store.flush()
                    drains[name] = time.perf_counter() - marks[2]
                times[name].append((marks[1] - marks[0], marks[2] - marks[1]))
                _check(name, found, ranks, versions[name][ranks])
                versions[name][ranks] = index + 1
        for name, store in stores.items():
            for ranks in batches[-2:]:
                _check(
                    name, store.read(0, scattered(ranks), out=found), ranks, versions[name][ranks]
                )
            _report(name, times[name][options.warmup :], drains[name], load, recorder)
            if name != "rocksdb":
                recorder.add(Measurement("read", name, "overhead", [overheads[name]], "B/row"))
    recorder.note(f"{load.key_space:,} rows of {load.dim} floats; {len(batches[0]):,} ids a batch.")
    recorder.note("Reads fill one reused buffer, and are all checked. Writes include the drain.")
    recorder.note("Overhead is resident memory beyond the rows' own floats.")


def _open(
    name: Name, config: Config, stack: contextlib.ExitStack
) -> KeyValueEmbedding | _UnorderedMap:
    options = config.stores
    if name == "unordered_map":
        return stack.enter_context(contextlib.closing(_UnorderedMap(config.load.dim)))
    store: DramStore | RocksDBStore = DramStore(shards=options.shards)
    if name == "rocksdb":
        folder = stack.enter_context(temporary_folder(options.folder))
        store = RocksDBStore(
            folder, options.cache_rows, shards=options.shards, direct_io=options.direct_io
        )
    tables, is_async = [KeyValueTable(config.load.dim)], options.enable_async_update
    return stack.enter_context(
        KeyValueEmbedding(tables, SGD(), store=store, enable_async_update=is_async)
    )


def _values(ranks: torch.Tensor, versions: torch.Tensor, dim: int) -> torch.Tensor:
    """Whole numbers that float32 holds exactly, which tell rows, writes and columns apart."""
    return ((ranks + 1_000_003 * versions) % 2**23).float()[:, None] + torch.arange(float(dim))


def _fill(store: KeyValueEmbedding | _UnorderedMap, load: LoadOptions) -> float:
    """Returns the overhead of a row, in bytes."""
    before, rows = resident_bytes(), max(FILL_BYTES // (4 * load.dim), 1)
    for first in range(0, load.key_space, rows):
        ranks = torch.arange(first, min(first + rows, load.key_space))
        store.write(0, scattered(ranks), _values(ranks, torch.tensor(0), load.dim))
    store.flush()
    return max((resident_bytes() - before) / load.key_space - 4 * load.dim, 0)


def _ranks(load: LoadOptions, count: int, seed: int) -> list[torch.Tensor]:
    workload = Workload(
        "kv",
        (load.key_space,),
        (load.dim,),
        bag_size=(load.bag_size,),
        batch_size=load.batch_size,
        distribution="power_law" if load.skew else "uniform",
        exponent=load.skew,
    )
    ranks = torch.stack([batch.indices for batch in make_batches(workload, count, seed)])
    draws = torch.rand(ranks.shape, generator=torch.Generator().manual_seed(seed + 1))
    unused = load.key_space + torch.arange(ranks.numel()).view_as(ranks)
    return list(torch.where(draws < load.hit_rate, ranks, unused))


def _check(name: str, found: torch.Tensor, ranks: torch.Tensor, versions: torch.Tensor) -> None:
    expected, is_new = _values(ranks, versions, found.shape[1]), versions < 0
    if is_new.any():
        with KeyValueEmbedding([KeyValueTable(found.shape[1])], SGD()) as empty:
            first_values = empty.read(0, scattered(ranks[is_new]))
        expected[is_new] = 0.0 if name == "unordered_map" else first_values
    if not torch.equal(found, expected):
        wrong = scattered(ranks[(found != expected).any(dim=1)])
        raise Disagreement(f"{name} read {len(wrong):,} wrong rows, first for the id {wrong[0]}")


def _report(
    name: str, times: list[tuple[float, float]], drain: float, load: LoadOptions, recorder: Recorder
) -> None:
    rows = load.batch_size * load.bag_size
    reads, writes = zip(*times, strict=True)
    # Writes are deferred, so only their total is a rate.
    for case, seconds, costs in (
        ("read", reads, reads),
        ("write", writes, [(sum(writes) + drain) / len(writes)]),
    ):
        recorder.add(Measurement(case, name, "rate", [rows / s for s in costs], "rows/s"))
        gibibytes = [rows * load.dim * 4 / 2**30 / s for s in costs]
        recorder.add(Measurement(case, name, "volume", gibibytes, "GiB/s"))
        latency = Measurement(case, name, "p50", [s * 1e3 for s in seconds])
        recorder.add(latency)
        recorder.add(Measurement(case, name, "p99", [latency.percentile(99)]))
    if name == "rocksdb":
        recorder.add(Measurement("write", name, "drain", [drain * 1e3]))
