"""Measures what a rank of a ShardedEmbedding holds and sends, beside the documented formulas."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist

from tbegen import compiler
from tbegen.benchmark import options
from tbegen.benchmark.batches import Ids, make_batches
from tbegen.benchmark.groups import KernelOptions
from tbegen.benchmark.options import option
from tbegen.benchmark.peak import Peak, in_megabytes
from tbegen.benchmark.ranks import on_ranks
from tbegen.benchmark.results import Recorder
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.spec import Signature, Table
from tbegen.spec.validation import DTYPES

Sizes = dict[tuple[str, str], float]
"""Megabytes, by contender and metric."""

_STEPS = 3
_HEADER_BYTES = 48


@attrs.frozen
class RankOptions:
    ranks: tuple[int, ...] = option((1, 2, 4), "the job sizes to measure", low=1, high=64)


@attrs.frozen
class Config:
    workloads: WorkloadOptions
    kernel: KernelOptions
    sharding: RankOptions


def run(config: Config, recorder: Recorder) -> None:
    workloads = config.workloads.selected(config.kernel.pooling)
    dtypes = config.kernel.dtype
    cases = [(w, dtype, n) for w in workloads for dtype in dtypes for n in config.sharding.ranks]
    for workload, dtype, ranks in recorder.track(cases, lambda case: case[0].name):
        found = on_ranks(ranks, "cpu", _measure, options.nested(config), workload, dtype)
        case = f"{workload.name} {dtype}, {ranks} ranks"
        for key in found[0]:
            recorder.add(in_megabytes(case, *key, max(own[key] for own in found)))
    recorder.note("Each figure is the largest of any rank, on the CPU over gloo.")
    recorder.note(
        "tables and step are peak resident memory; sent is what a step writes to sockets."
    )


def _measure(data: dict[str, Any], workload: Workload, dtype: str) -> Sizes:
    kernel = options.restore(Config, data).kernel
    # A tiny run first, so that the library and the threads are not counted.
    sizes_of(attrs.evolve(workload, rows=(8,), batch_size=1, replay=None), kernel, dtype)
    return sizes_of(workload, kernel, dtype)


def sizes_of(workload: Workload, kernel: KernelOptions, dtype: str) -> Sizes:
    """This rank's share. Every rank calls it."""
    from torch.distributed.device_mesh import init_device_mesh

    from tbegen.distributed import ShardedEmbedding

    mesh, tables = init_device_mesh("cpu", (dist.get_world_size(),)), workload.table_specs()
    batches = make_batches(workload, _STEPS, 0, dist.get_rank(), dist.get_world_size())
    peak = Peak(torch.device("cpu"))
    module = ShardedEmbedding(
        tables,
        kernel.optimizer.optimizer,
        mesh=mesh,
        pooling=kernel.pooling,
        dtype=DTYPES[dtype],
        backend=kernel.backend,
    )
    held, peak = peak.growth(), Peak(torch.device("cpu"))
    for ids in batches:
        dist.barrier()
        written = _bytes_written()
        output = module(*ids)
        output.backward(output.detach())
        written = _bytes_written() - written
        del output
    module.flush()
    measured = {"tables": held, "step": peak.growth(), "sent": written / 1e6}
    formulas = _formulas(tables, module.signature, module.local_rows(), batches[-1])
    return {("formula", metric): size / 1e6 for metric, size in formulas.items()} | {
        ("measured", metric): size for metric, size in measured.items()
    }


def _bytes_written() -> int:
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def _formulas(
    tables: Sequence[Table], signature: Signature, rows: list[range], ids: Ids
) -> dict[str, float]:
    """Those of docs/distributed.md, in bytes, for batches of one size."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    size, by_table = (len(ids.offsets) - 1) // len(tables), ids.by_table(len(tables))
    rows_of = _from_all_ranks(rows)
    ids_to = [
        sum(
            int(((own.indices >= held.start) & (own.indices < held.stop)).sum())
            for own, held in zip(by_table, theirs, strict=True)
        )
        for theirs in rows_of
    ]
    ids_from = [theirs[rank] for theirs in _from_all_ranks(ids_to)]
    dims_of = [
        [t.dim for t, held in zip(tables, theirs, strict=True) if held] for theirs in rows_of
    ]
    if signature.pooling == "none":
        bags, outputs = 1, len(ids.indices) * tables[0].dim
        values_to, values_from = ([n * tables[0].dim for n in ns] for ns in (ids_from, ids_to))
    else:
        bags, outputs = size, size * sum(table.dim for table in tables)
        values_to = [size * sum(dims_of[rank])] * ranks
        values_from = [size * sum(dims) for dims in dims_of]
    states = compiler.plan(signature).states.values()
    held = sum(
        len(own) * table.dim * signature.dtype.itemsize
        + sum(math.prod(s.shape(len(own), table.dim)) * s.dtype.itemsize for s in states)
        for table, own in zip(tables, rows, strict=True)
    )
    sent = sum(
        _HEADER_BYTES + 4 * (bags * len(dims_of[q]) + ids_to[q] + values_to[q] + values_from[q])
        for q in range(ranks)
        if q != rank
    )
    values = sum(values_to) + sum(values_from) + outputs
    step = 80 * len(ids.indices) + 32 * sum(ids_from) + 8 * values
    return {"tables": held, "step": step, "sent": sent}


def _from_all_ranks(value: Any) -> list[Any]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
