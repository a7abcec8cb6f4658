"""Times a TorchRec training step with our sharder beside TorchRec's own."""

import importlib.util
import time
from collections.abc import Sequence
from typing import Any, Literal

import attrs
import torch
import torch.distributed as dist

from tbegen.benchmark import options, torchrec_model
from tbegen.benchmark.batches import Ids, make_batches
from tbegen.benchmark.groups import MachineOptions, TimingOptions, require_device
from tbegen.benchmark.options import option
from tbegen.benchmark.ranks import on_ranks
from tbegen.benchmark.results import Disagreement, Measurement, Recorder
from tbegen.benchmark.stopwatch import PHASES, Stopwatch
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.errors import SpecError
from tbegen.optim import RowwiseAdagrad

Plan = Literal["table_wise", "row_wise"]

_OPTIMIZER = RowwiseAdagrad()


@attrs.frozen
class ShardingOptions:
    ranks: int = option(2, "processes, each with a batch of the workload's size", low=1, high=64)
    plans: tuple[Plan, ...] = option(("table_wise",), "how the tables are sharded")


@attrs.frozen
class Config:
    workloads: WorkloadOptions
    sharding: ShardingOptions
    machine: MachineOptions
    timing: TimingOptions


def run(config: Config, recorder: Recorder) -> None:
    if importlib.util.find_spec("torchrec") is None:
        raise SpecError("this benchmark needs TorchRec; install it as docs/torchrec.md says")
    require_device(config.machine.device)
    ranks, data = config.sharding.ranks, options.nested(config)
    recorder.fact("ranks", ranks)
    cases = [(w, plan) for w in config.workloads.selected() for plan in config.sharding.plans]
    for workload, plan in recorder.track(cases, lambda case: f"{case[0].name} {case[1]}"):
        found = on_ranks(ranks, config.machine.device, _measure, data, workload, plan)
        recorder.fact("threads a rank", found[0][0])
        for name, metric in found[0][1]:
            slowest = list(map(max, zip(*(own[name, metric] for _, own in found), strict=True)))
            recorder.add(Measurement(f"{workload.name} {plan}", name, metric, slowest))
    recorder.note("Row-wise Adagrad on float32 tables. Each time is that of the slowest rank.")
    recorder.note(
        "cpu is the processor time of a rank's threads in a step, which leaves out waits."
    )


def _measure(
    data: dict[str, Any], workload: Workload, plan: Plan
) -> tuple[int, dict[tuple[str, str], list[float]]]:
    config = options.restore(Config, data)
    count, seed = config.timing.warmup + config.timing.batches, config.timing.seed + dist.get_rank()
    with config.machine.applied() as kind:
        device = torch.empty(0, device=kind).device
        models = {name: _model(name, workload, plan, device, seed) for name in ("tbegen", "stock")}
        place = config.timing.seed, dist.get_rank(), dist.get_world_size()
        batches = [ids.to(device) for ids in make_batches(workload, count, *place)]
        width = sum(workload.for_each_table(workload.dim))
        grad = torch.randn(workload.batch_size, width, device=device)
        _require_agreement(workload, list(models.values()), batches[0], grad)

        watch = Stopwatch(models, config.timing, device)
        busy: dict[str, list[float]] = {name: [] for name in models}
        for name, index in watch.turns():
            features = _features(workload, batches[index])
            dist.barrier()
            used = time.process_time()
            watch.mark()
            output = models[name](features).values()
            watch.mark()
            output.backward(grad)
            models[name].fused_optimizer.step()
            watch.mark()
            busy[name].append(1e3 * (time.process_time() - used))
        return torch.get_num_threads(), {
            (name, metric): watch.milliseconds(name, *marks)
            for name in models
            for metric, marks in PHASES.items()
        } | {(name, "cpu"): own[config.timing.warmup :] for name, own in busy.items()}


def _model(name: str, workload: Workload, plan: Plan, device: torch.device, seed: int) -> Any:
    tables = workload.table_specs()
    if name == "tbegen":
        sharder = torchrec_model.our_sharder(_OPTIMIZER)
    elif any(table.dim % 4 for table in tables):
        raise SpecError(f"TorchRec's kernel cannot run {workload.name}; use multiples of 4 as dim")
    else:
        sharder = torchrec_model.stock_sharder(_OPTIMIZER, device)
    torch.manual_seed(seed)  # so that both models draw the same weights
    return torchrec_model.shard(tables, sharder, plan, device)


def _features(workload: Workload, ids: Ids) -> Any:
    return torchrec_model.features(torchrec_model.names(workload.table_count), ids)


def _require_agreement(
    workload: Workload, models: Sequence[Any], ids: Ids, grad: torch.Tensor
) -> None:
    """Both must look up the same values, before a step and after it."""
    for moment in ("before", "after"):
        ours, stock = (model(_features(workload, ids)).values() for model in models)
        error = (ours - stock).detach().norm() / stock.detach().norm().clamp(min=1e-30)
        dist.all_reduce(error)
        if not error <= 1e-5 * dist.get_world_size():
            raise Disagreement(
                f"{workload.name}: {moment} a step, the sharders' lookups differ by {error:.3g} "
                "of their norm, so their times cannot be compared"
            )
        ours.backward(grad)
        stock.backward(grad)
