"""Times training steps of key-value tables in DRAM, with all rows present, beside dense tables."""

import gc
from typing import Any

import attrs
import torch

from tbegen.benchmark.batches import Ids, make_batches
from tbegen.benchmark.groups import KernelOptions, MachineOptions, TimingOptions
from tbegen.benchmark.kv import FILL_BYTES, scattered
from tbegen.benchmark.results import Disagreement, Measurement, Recorder
from tbegen.benchmark.stopwatch import PHASES, Stopwatch
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.kv import KeyValueEmbedding, KeyValueTable
from tbegen.nn import TableBatchedEmbedding
from tbegen.spec.validation import DTYPES


@attrs.frozen
class Config:
    workloads: WorkloadOptions
    kernel: KernelOptions
    machine: MachineOptions
    timing: TimingOptions


def run(config: Config, recorder: Recorder) -> None:
    workloads = config.workloads.selected(config.kernel.pooling)
    with config.machine.applied():
        recorder.fact("threads", torch.get_num_threads())
        for workload in recorder.track(workloads, lambda workload: workload.name):
            for dtype in dict.fromkeys(config.kernel.dtype):
                _run_case(workload, dtype, config, recorder)
                gc.collect()  # before the next case's tables are made
    recorder.note("Both gave the same bits in every lookup.")


def _modules(
    workload: Workload, dtype: str, config: Config
) -> tuple[TableBatchedEmbedding, KeyValueEmbedding]:
    kernel, tables = config.kernel, workload.table_specs()
    keywords: dict[str, Any] = {
        "optimizer": kernel.optimizer.optimizer,
        "pooling": kernel.pooling,
        "dtype": DTYPES[dtype],
        "device": config.machine.device,
        "backend": kernel.backend,
        # Noise follows the id, and the two have different ids for a row.
        "stochastic_rounding": dtype == "float32",
    }
    dense = TableBatchedEmbedding(tables, **keywords)
    kv = KeyValueEmbedding([KeyValueTable(table.dim) for table in tables], **keywords)
    for index, weight in enumerate(dense.weights()):
        for ranks in torch.arange(len(weight)).split(max(FILL_BYTES // weight[0].nbytes, 1)):
            kv.write(index, scattered(ranks), weight[ranks[0] : ranks[-1] + 1])
    return dense, kv


def _run_case(workload: Workload, dtype: str, config: Config, recorder: Recorder) -> None:
    device, options = torch.device(config.machine.device), config.timing
    case = f"{workload.name} {dtype}" if len(config.kernel.dtype) > 1 else workload.name
    modules = dict(zip(("dense", "dram"), _modules(workload, dtype, config), strict=True))
    batches = make_batches(workload, options.warmup + options.batches, options.seed)
    arguments = {
        "dense": [ids.to(device) for ids in batches],
        "dram": [Ids(scattered(ids.indices), ids.offsets).to(device) for ids in batches],
    }
    watch = Stopwatch(modules, options, device)
    checksums: dict[str, list[int]] = {name: [] for name in modules}
    for name, index in watch.turns():
        watch.mark()
        output = modules[name](*arguments[name][index])
        watch.mark()
        output.backward(output.detach())
        watch.mark()
        checksums[name].append(int(output.detach().view(torch.int32).sum(dtype=torch.int32)))
    if checksums["dense"] != checksums["dram"]:
        raise Disagreement(f"{case}: the key-value tables and the dense ones gave different values")
    for name in modules:
        for metric, marks in PHASES.items():
            recorder.add(Measurement(case, name, metric, watch.milliseconds(name, *marks)))
