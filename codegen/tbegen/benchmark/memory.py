"""Measures the memory that building tables and training them take, beyond the tables' own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import attrs
import torch

from tbegen.benchmark import options
from tbegen.benchmark.batches import make_batches
from tbegen.benchmark.groups import KernelOptions, MachineOptions
from tbegen.benchmark.options import option
from tbegen.benchmark.peak import Peak, in_megabytes
from tbegen.benchmark.results import Recorder
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.nn import SparseOptimizer, TableBatchedEmbedding
from tbegen.spec.validation import DTYPES

_STEPS = 3


@attrs.frozen
class StepOptions:
    unfused: bool = option(False, "step by torch's clipping and SparseOptimizer, not in backward")


@attrs.frozen
class Config:
    workloads: WorkloadOptions
    step: StepOptions
    kernel: KernelOptions
    machine: MachineOptions


def run(config: Config, recorder: Recorder) -> None:
    workloads = config.workloads.selected(config.kernel.pooling)
    name = "unfused" if config.step.unfused else "tbegen"
    for workload in recorder.track(workloads, lambda workload: workload.name):
        for dtype in config.kernel.dtype:
            # In a new process, because kernels keep their scratch memory for the next step.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                sizes = pool.submit(_measure, options.nested(config), workload, dtype).result()
            for metric, size in sizes.items():
                recorder.add(in_megabytes(workload.name, f"{name} {dtype}", metric, size))
    recorder.note("building and step are the peak beyond the tables; a step's includes its output.")


def _measure(data: dict[str, Any], workload: Workload, dtype: str) -> dict[str, float]:
    config = options.restore(Config, data)
    with config.machine.applied() as device:
        # A tiny run first, so that the library and the threads are not counted.
        _sizes(attrs.evolve(workload, rows=(8,), batch_size=1, replay=None), config, dtype, device)
        return _sizes(workload, config, dtype, device)


def _sizes(
    workload: Workload, config: Config, dtype: str, device: torch.device
) -> dict[str, float]:
    batches = [ids.to(device) for ids in make_batches(workload, _STEPS, seed=0)]
    formula, is_fused = config.kernel.optimizer.optimizer, not config.step.unfused
    peak = Peak(device)
    module = TableBatchedEmbedding(
        workload.table_specs(),
        formula if is_fused else None,
        pooling=config.kernel.pooling,
        dtype=DTYPES[dtype],
        device=device,
        backend=config.kernel.backend,
    )
    optimizer = module.optimizer or SparseOptimizer(
        module.parameters(), formula, backend=config.kernel.backend
    )
    states = [module.state_dict(), *optimizer.state.values()]
    tables = sum(tensor.nbytes for state in states for tensor in state.values()) / 1e6
    building = max(peak.growth() - tables, 0.0)
    peak = Peak(device)
    for ids in batches:
        output = module(*ids)
        output.backward(output.detach())
        del output
        if not is_fused:
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    module.flush()
    ids_size = batches[0].indices.nbytes / 1e6
    return {"tables": tables, "ids": ids_size, "building": building, "step": peak.growth()}
