"""Counts what a device cache moves and launches, beside exact LRU. On a GPU it also times it."""

import collections
import contextlib
import gc
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import attrs
import torch

from tbegen.benchmark import timing
from tbegen.benchmark.batches import Ids, make_batches
from tbegen.benchmark.groups import KernelOptions, MachineOptions, TimingOptions
from tbegen.benchmark.kv import scattered
from tbegen.benchmark.options import option
from tbegen.benchmark.peak import require_room
from tbegen.benchmark.results import Measurement, Recorder
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.kv import KeyValueEmbedding, KeyValueTable
from tbegen.nn import TableBatchedEmbedding
from tbegen.runtime import plan_for
from tbegen.runtime.cache import STATS
from tbegen.runtime.cache_layout import record_bytes
from tbegen.spec import Signature
from tbegen.spec.validation import DTYPES

_LOGS = {"launches": "TBEGEN_EMULATOR_TRACE", "waits": "TBEGEN_EMULATOR_WAITS"}
_CPU = torch.device("cpu")

Phase = tuple[str | None, Sequence[Ids]]
"""Batches, with the case that they are measured as, if they are."""


@attrs.frozen
class CacheOptions:
    ids: tuple[Literal["dense", "int64"], ...] = option(("dense", "int64"), "the kinds of table")
    shares: tuple[float, ...] = option((), "of the rows, for further caches that evict", low=0)


@attrs.frozen
class Config:
    workloads: WorkloadOptions
    cache: CacheOptions
    kernel: KernelOptions
    machine: MachineOptions
    timing: TimingOptions


def run(config: Config, recorder: Recorder) -> None:
    workloads = config.workloads.selected(config.kernel.pooling)
    with config.machine.applied() as device:
        if device.type == "cuda":
            recorder.fact("link GB/s", round(timing.link_bandwidth(device) / 1e9, 1))
        for workload in recorder.track(workloads, lambda workload: workload.name):
            for dtype in dict.fromkeys(config.kernel.dtype):
                _run_workload(workload, dtype, config, recorder)
    recorder.note("Figures are for one step. A row that is missing counts as one miss.")


def lru_hit_rates(phases: Sequence[Phase], records: Sequence[int], budget: int) -> dict[str, float]:
    """Percentages by case, id by id. `records` has the bytes of a row of each table."""
    cache: collections.OrderedDict[tuple[int, int], int] = collections.OrderedDict()
    used, rates = 0, {}
    for case, batches in phases:
        misses = 0
        for batch in batches:
            for table, (ids, _) in enumerate(batch.by_table(len(records))):
                for row in ids.tolist():
                    if (table, row) in cache:
                        cache.move_to_end((table, row))
                        continue
                    cache[table, row] = records[table]
                    misses, used = misses + 1, used + records[table]
                    while used > budget:
                        used -= cache.popitem(last=False)[1]
        if case:
            rates[case] = 100 - 100 * misses / max(sum(len(b.indices) for b in batches), 1)
    return rates


def _run_workload(workload: Workload, dtype: str, config: Config, recorder: Recorder) -> None:
    kernel, options, tables = config.kernel, config.timing, workload.table_specs()
    name = f"{workload.name} {dtype}" if len(kernel.dtype) > 1 else workload.name
    signature = Signature(kernel.optimizer.optimizer, dims=workload.dim, dtype=DTYPES[dtype])
    plan = plan_for(signature, kernel.backend, torch.device(config.machine.device))
    records = [record_bytes(plan, table.dim) for table in tables]
    whole = sum(table.rows * size for table, size in zip(tables, records, strict=True))
    require_room(f"the tables of {workload.name}", whole, _CPU, "set max_rows")

    batches = make_batches(workload, options.warmup + options.batches, options.seed)
    timed = batches[options.warmup :]
    # One row of each table is enough to load the kernels and size their scratch memory.
    opening = Ids(torch.zeros_like(timed[0].indices), timed[0].offsets)
    seen = _distinct([opening, *timed], len(tables))
    roomy = sum(len(rows) * size for rows, size in zip(seen, records, strict=True))
    filling: list[Phase] = [(None, [opening]), (f"{name} cold", timed[:1]), (None, timed[1:])]
    runs = [(roomy, [*filling, (f"{name} warm", timed)])]
    for share in config.cache.shares:
        case = f"{name} {100 * share:g}%"
        runs.append((int(whole * share), [(None, batches[: options.warmup]), (case, timed)]))

    for budget, phases in runs:
        found: list[Measurement] = []
        for kind in dict.fromkeys(config.cache.ids):
            found += _measure(kind, workload, dtype, budget, phases, config)
            gc.collect()  # before the next tables are made
        for case, rate in lru_hit_rates(phases, records, budget).items():
            lru = Measurement(case, "exact LRU", "hit rate", [rate], "%", is_peer=True)
            for measurement in (*(each for each in found if each.case == case), lru):
                recorder.add(measurement)
        recorder.save()


def _distinct(batches: Sequence[Ids], tables: int) -> list[torch.Tensor]:
    by_table = zip(*(batch.by_table(tables) for batch in batches), strict=True)
    return [torch.cat([ids for ids, _ in own]).unique() for own in by_table]


def _measure(
    kind: str, workload: Workload, dtype: str, budget: int, phases: Sequence[Phase], config: Config
) -> Iterator[Measurement]:
    kernel, tables = config.kernel, workload.table_specs()
    device = torch.device(config.machine.device)
    keywords: dict[str, Any] = {
        "optimizer": kernel.optimizer.optimizer,
        "pooling": kernel.pooling,
        "dtype": DTYPES[dtype],
        "device": device,
        "backend": kernel.backend,
        "device_cache_bytes": budget,
    }
    module: Any
    if kind == "dense":
        module = TableBatchedEmbedding(tables, **keywords)
    else:
        module = KeyValueEmbedding([KeyValueTable(table.dim) for table in tables], **keywords)
        # A row that the store lacks would be computed on the device, and move nothing.
        every = [batch for _, batches in phases for batch in batches]
        for index, rows in enumerate(_distinct(every, len(tables))):
            module.write(index, scattered(rows), torch.rand(len(rows), tables[index].dim))

    clock = timing.Clock(device)
    for case, batches in phases:
        if kind == "int64":
            batches = [Ids(scattered(batch.indices), batch.offsets) for batch in batches]
        batches = [batch.to(device) for batch in batches]
        before = module.stats()
        with _emulator_counts(device) as counts, timing.no_collections():
            marks = [clock.mark()]
            for batch in batches:
                output = module(*batch)
                output.backward(output.detach())
                marks.append(clock.mark())
        after = module.stats()
        moved = {key: after[key] - before[key] for key in STATS}
        if case is None:
            continue
        hits, steps = moved["device_hits"], len(batches)
        rate = 100 * hits / max(hits + moved["device_misses"], 1)
        yield Measurement(case, kind, "hit rate", [rate], "%")
        yield Measurement(case, kind, "misses", [moved["device_misses"] / steps], "rows")
        for way in ("device", "host"):
            yield Measurement(case, kind, f"to {way}", [moved[f"bytes_to_{way}"] / steps], "bytes")
        for metric, count in counts.items():
            yield Measurement(case, kind, metric, [count / steps], "calls")
        if device.type == "cuda":
            yield Measurement(case, kind, "step", list(map(clock.milliseconds, marks, marks[1:])))
    module.flush()


@contextlib.contextmanager
def _emulator_counts(device: torch.device) -> Iterator[dict[str, int]]:
    """Filled on leaving, unless the device is a GPU."""
    counts: dict[str, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        paths = {metric: Path(folder, metric) for metric in _LOGS if device.type != "cuda"}
        with mock.patch.dict(os.environ, {_LOGS[key]: str(path) for key, path in paths.items()}):
            yield counts
        for metric, path in paths.items():
            counts[metric] = path.read_text().count("\n") if path.exists() else 0
