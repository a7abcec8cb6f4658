"""Runs the pipelines on every rank, and gathers their times and weights."""

import ctypes
import gc
import hashlib
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tbegen.benchmark import options, timing
from tbegen.benchmark.batches import make_batches
from tbegen.benchmark.groups import require_device
from tbegen.benchmark.peak import Peak, in_megabytes
from tbegen.benchmark.pipeline.config import Config, Variant
from tbegen.benchmark.pipeline.tables import Tables, open_tables
from tbegen.benchmark.pipeline.training import DenseLayers, Sample, train
from tbegen.benchmark.ranks import on_ranks
from tbegen.benchmark.results import Disagreement, Measurement, Recorder, require_writable
from tbegen.benchmark.workloads import Workload

_PROFILED_STEPS = 4
_STRETCHES = 4


class Outcome(NamedTuple):
    """Of one variant on one rank."""

    milliseconds: list[float]
    peak: float
    threads: int
    loss: float
    digest: bytes


def run(config: Config, recorder: Recorder) -> None:
    require_device(config.machine.device)
    workloads, ranks = config.selected_workloads(), config.run.world_size
    for workload in workloads:
        config.require_runnable(workload)
    if config.run.profile:
        require_writable(config.run.profile / "trace.json")
    kind = "key_value" if config.is_key_value else "fused"
    recorder.fact("ranks", ranks)
    recorder.fact("tables", f"{config.run.kernel} {kind} {config.sharding_type}")
    for workload in recorder.track(workloads, lambda workload: workload.name):
        found = on_ranks(ranks, config.machine.device, _on_rank, options.nested(config), workload)
        by_variant = dict(zip(config.variants(), zip(*found, strict=True), strict=True))
        recorder.fact("threads a rank", found[0][0].threads)
        digests = {
            str(variant): hashlib.sha256(b"".join(each.digest for each in own)).hexdigest()[:12]
            for variant, own in by_variant.items()
        }
        if len(set(digests.values())) > 1:
            raise Disagreement(f"{workload.name}: the pipelines reach other weights: {digests}")
        for variant, own in by_variant.items():
            for measurement in _measurements(workload, str(variant), own):
                recorder.add(measurement)
        loss = statistics.mean(own[0].loss for own in found)
        if not math.isfinite(loss):  # weights that are all NaN would agree
            raise Disagreement(f"{workload.name}: the loss is {loss}; lower the learning rates")
        recorder.note(f"{workload.name}: last loss {loss:.6f}, weights {min(digests.values())}")
    recorder.note("Times are the slowest rank's, and memory is the largest rank's.")


def _measurements(workload: Workload, name: str, ranks: Sequence[Outcome]) -> list[Measurement]:
    slowest = max((each.milliseconds for each in ranks), key=sum)
    steps = Measurement(workload.name, name, "p50", slowest)
    # Over stretches of steps, so that a slow step counts and yet the rate has a spread.
    stretches = torch.tensor(slowest).chunk(_STRETCHES)
    rates = [1e3 * workload.batch_size * len(ranks) / float(each.mean()) for each in stretches]
    p90, p10 = steps.percentile(90), steps.percentile(10)
    return [
        Measurement(workload.name, name, "throughput", rates, "samples/s"),
        steps,
        Measurement(workload.name, name, "p90", [p90], resolution=p90 - p10),
        in_megabytes(workload.name, name, "peak memory", max(each.peak for each in ranks)),
    ]


def _on_rank(data: dict[str, Any], workload: Workload) -> list[Outcome]:
    config = options.restore(Config, data)
    with config.machine.applied() as kind:
        samples = _samples(workload, config, torch.empty(0, device=kind).device)
        return [_measure(workload, config, variant, samples) for variant in config.variants()]


def _samples(workload: Workload, config: Config, device: torch.device) -> list[Sample]:
    """Two more than are timed, so that the last timed steps also have batches to route."""
    count = config.run.warmup + config.run.num_batches + 2
    rank, ranks = dist.get_rank(), dist.get_world_size()
    seed = config.run.seed * ranks + rank
    shape = (count, workload.batch_size, config.model.num_float_features)
    dense = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)
    labels = (dense.sum(dim=2) > 0).float()
    batches = make_batches(workload, count, config.run.seed, rank, ranks)
    return list(map(Sample, dense, [ids.to(device) for ids in batches], labels))


def _measure(
    workload: Workload, config: Config, variant: Variant, samples: list[Sample]
) -> Outcome:
    gc.collect()  # the last variant's tables
    device, specs = samples[0].dense.device, workload.table_specs()
    with open_tables(specs, config, variant.is_async, device) as tables:
        layers, clock = DenseLayers(specs, config, device), timing.Clock(device)
        peak, marks = Peak(device), []
        with timing.no_collections():
            for loss in train(variant.pipeline, layers, tables, samples):
                marks.append(clock.mark())
                last_loss = loss
        tables.flush()
        timed = marks[config.run.warmup - 1 : -2]
        times = list(map(clock.milliseconds, timed, timed[1:]))
        size, digest = peak.total(), _digest(layers, tables, samples)
        if config.run.profile:
            name = f"{workload.name}-{variant}-rank{dist.get_rank()}.json"
            path = config.run.profile / name.replace(" ", "_").replace("/", "_")
            _profile(variant, layers, tables, samples[:_PROFILED_STEPS], path)
    return Outcome(times, size, torch.get_num_threads(), float(last_loss), digest)


@torch.no_grad()
def _digest(layers: DenseLayers, tables: Tables, samples: Sequence[Sample]) -> bytes:
    """Of the dense weights, and of every trained row as its bags now pool it."""
    hasher = hashlib.sha256()
    pooled = (tables.look_up(tables.route(sample.ids)) for sample in samples)
    for tensors in (layers.parameters(), pooled):
        for tensor in tensors:
            copy = tensor.detach().cpu().contiguous()
            hasher.update(ctypes.string_at(copy.data_ptr(), copy.nbytes))
    return hasher.digest()


def _profile(
    variant: Variant, layers: DenseLayers, tables: Tables, samples: Sequence[Sample], path: Path
) -> None:
    with torch.profiler.profile() as profiler:
        list(train(variant.pipeline, layers, tables, samples))
        tables.flush()
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
