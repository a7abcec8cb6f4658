"""Times a training step through FBGEMM's interface, and the same step without the adapter."""

import gc
import statistics

import attrs
import torch

from tbegen.benchmark.agreement import require_agreement
from tbegen.benchmark.batches import make_batches
from tbegen.benchmark.checkout import Setup
from tbegen.benchmark.contenders import Contender, fused
from tbegen.benchmark.groups import MachineOptions, TimingOptions
from tbegen.benchmark.peak import require_room
from tbegen.benchmark.results import Measurement, Recorder
from tbegen.benchmark.stopwatch import Stopwatch
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.compat import fbgemm
from tbegen.optim import RowwiseAdagrad


@attrs.frozen
class Config:
    workloads: WorkloadOptions
    machine: MachineOptions
    timing: TimingOptions


def run(config: Config, recorder: Recorder) -> None:
    workloads = config.workloads.selected("sum")
    with config.machine.applied() as device:
        for workload in workloads:
            size = sum(4 * table.rows * (table.dim + 1) for table in workload.table_specs())
            require_room(f"the tables of {workload.name}", 2 * size, device, "set max_rows")
        recorder.fact("threads", torch.get_num_threads())
        for workload in recorder.track(workloads, lambda workload: workload.name):
            _run_workload(workload, device, config.timing, recorder)
            gc.collect()  # before the next workload's tables are made


def _adapter(setup: Setup) -> Contender:
    """With FBGEMM's defaults, the WARNING bounds check among them."""
    place = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    if setup.device.type == "cuda":
        place = (fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, *place) for table in setup.tables],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        device=setup.device,
    )
    return Contender(module.split_embedding_weights(), module)


def _run_workload(
    workload: Workload, device: torch.device, options: TimingOptions, recorder: Recorder
) -> None:
    setup = Setup(workload.table_specs(), RowwiseAdagrad(), "sum", torch.float32, device, "auto")
    plain, adapter = fused(setup), _adapter(setup)
    for target, source in zip(adapter.weights, plain.weights, strict=True):
        target.copy_(source)
    contenders = {"tbegen": plain, "adapter": adapter}
    count = options.warmup + options.batches
    batches = [ids.to(device) for ids in make_batches(workload, count, options.seed)]
    width = sum(table.dim for table in setup.tables)
    generator = torch.Generator().manual_seed(options.seed)
    grad = torch.randn(workload.batch_size, width, generator=generator).to(device)
    require_agreement(workload.name, contenders, batches[0], grad)

    watch = Stopwatch(contenders, options, device)
    for name, index in watch.turns():
        watch.mark()
        contenders[name].forward(*batches[index]).backward(grad)
        watch.mark()

    steps = {name: watch.milliseconds(name) for name in contenders}
    for name, samples in steps.items():
        recorder.add(Measurement(workload.name, name, "step", samples))
    pairs = zip(steps["adapter"], steps["tbegen"], strict=True)
    added = statistics.median(adapted / bare - 1 for adapted, bare in pairs)
    recorder.note(f"{workload.name}: batch by batch, the adapter adds a median {added:.1%}")
