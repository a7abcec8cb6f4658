"""Times lookups and training steps beside FBGEMM and nn.EmbeddingBag."""

import gc
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
import torch

from tbegen import compiler
from tbegen.benchmark import timing
from tbegen.benchmark.batches import Ids, make_batches
from tbegen.benchmark.contenders import CONTENDERS, Contender, Setup, Unavailable, fill_rows
from tbegen.benchmark.groups import KernelOptions, MachineOptions, TimingOptions
from tbegen.benchmark.options import option
from tbegen.benchmark.peak import require_room
from tbegen.benchmark.results import Disagreement, Measurement, Recorder
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.errors import SpecError
from tbegen.spec import Signature, Table
from tbegen.spec.validation import DTYPES

Name = Literal["tbegen", "fbgemm", "torch", "unfused", "sparse_optimizer"]


@attrs.frozen
class ContenderOptions:
    contenders: tuple[Name, ...] = option(
        ("tbegen", "fbgemm", "torch"),
        "ratios are to the first. torch is nn.EmbeddingBag with torch.optim; unfused is our "
        "module, and sparse_optimizer is nn.EmbeddingBag, with tbegen.SparseOptimizer",
    )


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
            _require_room(workload, config, device)
        bandwidth = timing.copy_bandwidth(device)
        recorder.fact("threads", torch.get_num_threads())
        recorder.fact("copy GB/s", round(bandwidth / 1e9, 1))
        for workload in recorder.track(workloads, lambda workload: workload.name):
            _run_workload(workload, config, bandwidth, recorder)
            gc.collect()  # before the next workload's tables are made


def _require_room(workload: Workload, config: Config, device: torch.device) -> None:
    tables, size = workload.table_specs(), 0
    for dtype in set(config.kernel.dtype):
        sizes = _row_bytes(tables, DTYPES[dtype], config.kernel)
        size += sum(table.rows * sum(own) for table, own in zip(tables, sizes, strict=True))
    size *= len(set(config.contenders.contenders))
    require_room(
        f"the tables of {workload.name}", size, device, "set max_rows, or fewer contenders"
    )


def _run_workload(workload: Workload, config: Config, bandwidth: float, recorder: Recorder) -> None:
    device, options = torch.device(config.machine.device), config.timing
    tables = workload.table_specs()
    count = options.warmup + options.batches
    batches = [ids.to(device) for ids in make_batches(workload, count, options.seed)]
    grads = _gradients(workload, batches, config)
    contenders = _contenders(workload, config, recorder)
    arguments = {name: list(map(each.arguments, batches)) for name, each in contenders.items()}
    require_agreement(workload.name, contenders, batches[0], grads[0])

    clock = timing.Clock(device)
    marks: dict[str, list[list[Any]]] = {name: [] for name in contenders}
    with timing.no_collections():
        for name, index in timing.in_turn(list(marks), range(count), options.batches_per_turn):
            marks[name].append(_step(contenders[name], arguments[name][index], grads[index], clock))

    distinct = [len(ids.indices.unique()) for ids in batches[-1].by_table(len(tables))]
    recorder.note(f"{workload.name}: {len(batches[-1].indices):,} ids, {sum(distinct):,} distinct")
    for name, contender in contenders.items():
        traffic = {}
        if not contender.substitute:
            sizes = _row_bytes(tables, contender.weights[0].dtype, config.kernel)
            traffic = _traffic(sizes, distinct, batches[-1], grads[-1])
        phases = {"forward": (0, 1), "backward": (1, 2), "optimizer": (2, 3), "step": (0, -1)}
        if contender.optimizer is None:
            del phases["optimizer"]
        for metric, (start, end) in phases.items():
            samples = [clock.milliseconds(m[start], m[end]) for m in marks[name][options.warmup :]]
            floor = 1e3 * traffic[metric] / bandwidth if metric in traffic else None
            key = workload.name, name, metric
            recorder.add(Measurement(*key, samples, floor=floor, is_peer=contender.is_peer))


def _contenders(workload: Workload, config: Config, recorder: Recorder) -> dict[str, Contender]:
    kernel, device = config.kernel, torch.device(config.machine.device)
    tables, found = workload.table_specs(), {}
    for name in dict.fromkeys(config.contenders.contenders):
        for dtype in dict.fromkeys(kernel.dtype):
            label = f"{name} {dtype}" if len(kernel.dtype) > 1 else name
            optimizer = kernel.optimizer.optimizer
            setup = Setup(tables, optimizer, kernel.pooling, DTYPES[dtype], device, kernel.backend)
            try:
                contender = CONTENDERS[name](setup)
            except Unavailable as reason:
                recorder.note(f"{workload.name}: {label} is left out, because {reason}")
                continue
            if contender.substitute:
                label += f" ({contender.substitute})"
                recorder.note(
                    f"{name} has no sparse {type(optimizer).__name__} like this one, so it runs "
                    f"plain {contender.substitute}, and only its lookup is checked"
                )
            for index, weight in enumerate(contender.weights):
                fill_rows(weight, tables[index], index)
            found[label] = contender
    if not found:
        raise SpecError(f"no contender can run {workload.name}; add tbegen to contenders")
    return found


def _gradients(workload: Workload, batches: Sequence[Ids], config: Config) -> list[torch.Tensor]:
    width = sum(workload.for_each_table(workload.dim))
    heights = [workload.batch_size] * len(batches)
    if config.kernel.pooling == "none":
        width, heights = workload.dim[0], [len(ids.indices) for ids in batches]
    device = batches[0].indices.device
    generator = torch.Generator(device).manual_seed(config.timing.seed)
    grad = torch.randn(max(heights), width, generator=generator, device=device)
    return [grad[:height] for height in heights]


def _step(
    contender: Contender, arguments: Sequence[Any], grad: torch.Tensor, clock: timing.Clock
) -> list[Any]:
    start = clock.mark()
    output = contender.forward(*arguments)
    looked_up = clock.mark()
    output.backward(grad)
    marks = [start, looked_up, clock.mark()]
    if contender.optimizer is not None:
        with torch.sparse.check_sparse_tensor_invariants(False):  # the default, without a warning
            contender.optimizer.step()
        marks.append(clock.mark())
        contender.optimizer.zero_grad()
    return marks


def require_agreement(
    case: str, contenders: Mapping[str, Contender], ids: Ids, grad: torch.Tensor
) -> None:
    """Contenders must look up the same values, and one step must change those alike."""
    leader = next(iter(sorted(contenders, key=lambda name: bool(contenders[name].substitute))))
    before, after = _around_a_step(contenders[leader], ids, grad)
    change = float((after - before).norm())
    for name, contender in contenders.items():
        if name == leader:
            continue
        dtypes = (contender.weights[0].dtype, contenders[leader].weights[0].dtype)
        rounding = 1e-5 + max(torch.finfo(dtype).eps for dtype in dtypes)
        own_before, own_after = _around_a_step(contender, ids, grad)
        checks = [("lookups", own_before, before, 0.0)]
        if not contender.substitute:
            # SparseAdam adds eps before its bias correction, which moves the smallest gradients.
            checks.append(("updates", own_after, after, 5e-3 * change))
        for what, own, expected, slack in checks:
            error, allowed = (own - expected).norm(), rounding * expected.norm() + slack
            if not error <= allowed:
                raise Disagreement(
                    f"{case}: the {what} of {name} and {leader} differ by {error:.3g} in norm, "
                    f"where {allowed:.3g} is allowed, so their times cannot be compared; check "
                    "the optimizer with `tbegen verify`"
                )


def _around_a_step(contender: Contender, ids: Ids, grad: torch.Tensor) -> list[torch.Tensor]:
    arguments = contender.arguments(ids)
    with torch.no_grad():
        before = contender.forward(*arguments)
    _step(contender, arguments, grad, timing.Clock(grad.device))
    with torch.no_grad():
        return [before, contender.forward(*arguments)]


def _row_bytes(
    tables: Sequence[Table], dtype: torch.dtype, kernel: KernelOptions
) -> list[tuple[int, int]]:
    """The size of a row, and of its state, in each table."""
    signature = Signature(kernel.optimizer.optimizer, dims=[table.dim for table in tables])
    states = compiler.plan(signature).states.values()
    return [
        (
            table.dim * dtype.itemsize,
            sum(math.prod(state.shape(1, table.dim)) * state.dtype.itemsize for state in states),
        )
        for table in tables
    ]


def _traffic(
    sizes: Sequence[tuple[int, int]], distinct: Sequence[int], ids: Ids, grad: torch.Tensor
) -> dict[str, float]:
    """The bytes that must move: each distinct row and its state once, ids, outputs, gradients."""
    rows = sum(count * row for count, (row, _) in zip(distinct, sizes, strict=True))
    state = sum(count * state for count, (_, state) in zip(distinct, sizes, strict=True))
    forward = rows + ids.indices.nbytes + ids.offsets.nbytes + grad.nbytes
    return {"forward": forward, "step": forward + state + grad.nbytes}
