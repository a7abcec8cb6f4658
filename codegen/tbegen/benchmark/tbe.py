"""Times lookups and training steps beside FBGEMM and nn.EmbeddingBag."""

import functools
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import torch

from tbegen.benchmark import checkout, timing, traffic
from tbegen.benchmark.agreement import require_agreement
from tbegen.benchmark.batches import make_batches, make_gradients
from tbegen.benchmark.checkout import Setup, Unavailable
from tbegen.benchmark.contenders import CONTENDERS, Contender, fill_rows, fused
from tbegen.benchmark.groups import KernelOptions, MachineOptions, TimingOptions
from tbegen.benchmark.options import option
from tbegen.benchmark.peak import require_room
from tbegen.benchmark.results import Measurement, Recorder
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.errors import SpecError
from tbegen.spec.validation import DTYPES

Name = Literal[
    "tbegen",
    "fbgemm",
    "torch",
    "torch_dense",
    "unfused",
    "clipped",
    "converted",
    "sparse_optimizer",
    "bare_loop",
]


@attrs.frozen
class ContenderOptions:
    contenders: tuple[Name, ...] = option(
        ("tbegen", "fbgemm", "torch", "bare_loop"),
        "ratios are to the first. torch is nn.EmbeddingBag with torch.optim, and torch_dense that "
        "with dense gradients. These use tbegen.SparseOptimizer: unfused is our module, clipped "
        "that with torch's clipping, converted our nn.EmbeddingBag, and sparse_optimizer torch's. "
        "bare_loop only reads and rewrites each distinct row, which is the CPU's limit",
    )
    baseline: Path | None = option(None, "another checkout of tbegen, to race as well")

    def names(self) -> list[str]:
        first, *others = dict.fromkeys(self.contenders)
        return [first, *(["baseline"] if self.baseline else []), *others]


@attrs.frozen
class Config:
    workloads: WorkloadOptions
    contenders: ContenderOptions
    kernel: KernelOptions
    machine: MachineOptions
    timing: TimingOptions


def run(config: Config, recorder: Recorder) -> None:
    workloads = config.workloads.selected(config.kernel.pooling)
    with config.machine.applied() as device:
        for workload in workloads:
            size = sum(map(traffic.table_bytes, _setups(workload, config).values()))
            size *= len(config.contenders.names())
            remedy = "set max_rows, or fewer contenders"
            require_room(f"the tables of {workload.name}", size, device, remedy)
        recorder.fact("threads", torch.get_num_threads())
        if config.contenders.baseline:
            recorder.fact("baseline", checkout.describe(config.contenders.baseline))
        # Scattered rows can reach a GPU's copy bandwidth, but not a CPU's.
        bandwidth = timing.copy_bandwidth(device) if device.type == "cuda" else None
        if bandwidth:
            recorder.fact("copy GB/s", round(bandwidth / 1e9, 1))
        for workload in recorder.track(workloads, lambda workload: workload.name):
            _run_workload(workload, config, bandwidth, recorder)
            gc.collect()  # before the next workload's tables are made


def _setups(workload: Workload, config: Config) -> dict[str, Setup]:
    kernel, device = config.kernel, torch.device(config.machine.device)
    tables, optimizer = workload.table_specs(), kernel.optimizer.optimizer
    return {
        dtype: Setup(tables, optimizer, kernel.pooling, DTYPES[dtype], device, kernel.backend)
        for dtype in kernel.dtype
    }


def _run_workload(
    workload: Workload, config: Config, bandwidth: float | None, recorder: Recorder
) -> None:
    device, options = torch.device(config.machine.device), config.timing
    count = options.warmup + options.batches
    batches = make_batches(workload, count, options.seed, device=device)
    grads = make_gradients(workload, batches, config.kernel.pooling, options.seed)
    contenders, setups = _contenders(workload, config, recorder)
    arguments = {name: list(map(each.arguments, batches)) for name, each in contenders.items()}
    require_agreement(workload.name, contenders, batches[0], grads[0])

    clock = timing.Clock(device)
    marks: dict[str, list[list[Any]]] = {name: [] for name in contenders}
    with timing.no_collections():
        for name, index in timing.in_turn(list(marks), range(count), options.batches_per_turn):
            marks[name].append(_step(contenders[name], arguments[name][index], grads[index], clock))

    distinct = traffic.distinct_rows(batches[-1], workload.table_count)
    recorder.note(f"{workload.name}: {len(batches[-1].indices):,} ids, {sum(distinct):,} distinct")
    for name, contender in contenders.items():
        floors = {}
        if bandwidth and not contender.substitute:
            floors = traffic.floors(setups[name], distinct, batches[-1], grads[-1], bandwidth)
        phases = {"forward": (0, 1), "backward": (1, 2), "optimizer": (2, 3), "step": (0, -1)}
        if contender.optimizer is None:
            del phases["optimizer"]
        for metric, (start, end) in phases.items():
            samples = [clock.milliseconds(m[start], m[end]) for m in marks[name][options.warmup :]]
            key, floor = (workload.name, name, metric), floors.get(metric)
            recorder.add(Measurement(*key, samples, floor=floor, is_peer=contender.is_peer))


def _contenders(
    workload: Workload, config: Config, recorder: Recorder
) -> tuple[dict[str, Contender], dict[str, Setup]]:
    makers, found, setups = dict(CONTENDERS), {}, {}
    if root := config.contenders.baseline:
        makers["baseline"] = functools.partial(fused, checkout=checkout.checkout_at(root))
    for name in config.contenders.names():
        for dtype, setup in _setups(workload, config).items():
            label = f"{name} {dtype}" if len(config.kernel.dtype) > 1 else name
            try:
                contender = makers[name](setup)
            except Unavailable as reason:
                recorder.note(f"{workload.name}: {label} is left out, because {reason}")
                continue
            if contender.substitute:
                label += f" ({contender.substitute})"
                recorder.note(
                    f"{name} has no sparse {type(setup.optimizer).__name__} like this one, so it "
                    f"runs plain {contender.substitute}, and only its lookup is checked"
                )
            for index, weight in enumerate(contender.weights):
                fill_rows(weight, setup.tables[index], index)
            found[label], setups[label] = contender, setup
    if not found:
        raise SpecError(f"no contender can run {workload.name}; add tbegen to contenders")
    return found, setups


def _step(
    contender: Contender, arguments: Sequence[Any], grad: torch.Tensor, clock: timing.Clock
) -> list[Any]:
    start = clock.mark()
    output = contender.forward(*arguments)
    looked_up = clock.mark()
    contender.backward(output, grad)
    marks = [start, looked_up, clock.mark()]
    if contender.optimizer is not None:
        contender.run_optimizer()
        marks.append(clock.mark())
        contender.optimizer.zero_grad()
    return marks
