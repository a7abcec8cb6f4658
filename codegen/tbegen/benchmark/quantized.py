"""Times lookups in quantised tables beside FBGEMM's inference module, on the same bytes."""

import gc
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import attrs
import torch

from tbegen.benchmark import timing
from tbegen.benchmark.batches import Ids, make_batches
from tbegen.benchmark.checkout import Unavailable
from tbegen.benchmark.groups import Dtype, MachineOptions, TimingOptions
from tbegen.benchmark.options import option
from tbegen.benchmark.results import Disagreement, Measurement, Recorder
from tbegen.benchmark.stopwatch import Stopwatch
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.compat import fbgemm as adapter
from tbegen.errors import SpecError
from tbegen.nn import QuantizedEmbedding
from tbegen.runtime import memory
from tbegen.spec import Table
from tbegen.spec.validation import DTYPES

_PATTERN_ROWS = 4099

_Module = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@attrs.frozen
class QuantizedOptions:
    formats: tuple[Literal["int8", "int4", "int2", "fp8", "fp16", "fp32"], ...] = option(
        ("int8", "int4"), "the row formats; each workload runs in each"
    )
    contenders: tuple[Literal["tbegen", "adapter", "fbgemm"], ...] = option(
        ("tbegen", "adapter", "fbgemm"), "ratios are to the first. adapter is tbegen.compat.fbgemm"
    )
    pooling: Literal["sum", "mean", "none"] = option("sum", "how a bag's rows are combined")
    output_dtype: Dtype = option("float32", "of the output")
    index_dtype: Literal["int32", "int64"] = option("int32", "of the ids and offsets")


@attrs.frozen
class Config:
    workloads: WorkloadOptions
    quantized: QuantizedOptions
    machine: MachineOptions
    timing: TimingOptions


def run(config: Config, recorder: Recorder) -> None:
    workloads = config.workloads.selected(config.quantized.pooling)
    cases = [(workload, name) for workload in workloads for name in config.quantized.formats]
    with config.machine.applied() as device, torch.no_grad():
        bandwidth = timing.copy_bandwidth(device)
        recorder.fact("threads", torch.get_num_threads())
        recorder.fact("copy GB/s", round(bandwidth / 1e9, 1))
        for workload, name in recorder.track(cases, lambda case: f"{case[0].name} {case[1]}"):
            _run_case(workload, name, config, bandwidth, recorder)
            gc.collect()  # before the next case's tables are made


def _run_case(
    workload: Workload, row_format: str, config: Config, bandwidth: float, recorder: Recorder
) -> None:
    case, options = f"{workload.name} {row_format}", config.timing
    device, dtype = (
        torch.device(config.machine.device),
        getattr(torch, config.quantized.index_dtype),
    )
    count = options.warmup + options.batches
    batches = make_batches(workload, count, options.seed)
    batches = [Ids(*(tensor.to(device, dtype) for tensor in ids)) for ids in batches]
    tables = workload.table_specs()
    rows = [_rows(table, row_format, device) for table in tables]
    modules: dict[str, _Module] = {}
    name: str
    for name in dict.fromkeys(config.quantized.contenders):
        try:
            modules[name] = _module(name, tables, row_format, rows, config.quantized)
        except Unavailable as reason:
            recorder.note(f"{case}: {name} is left out, because {reason}")
    if not modules:
        raise SpecError(f"no contender can run {case}; add tbegen to contenders")
    output = _agreed_output(case, {name: module(*batches[0]) for name, module in modules.items()})

    watch = Stopwatch(modules, options, device)
    for name, index in watch.turns():
        module, (indices, offsets) = modules[name], batches[index]
        watch.mark()
        module(indices, offsets)
        watch.mark()

    pieces = zip(batches[0].by_table(len(tables)), rows, strict=True)
    traffic = sum(len(ids.indices.unique()) * data.shape[1] for ids, data in pieces)
    traffic += sum(tensor.nbytes for tensor in (*batches[0], output))
    for name in modules:
        samples = [1e3 * sample for sample in watch.milliseconds(name)]
        recorder.add(Measurement(case, name, "forward", samples, "us", 1e6 * traffic / bandwidth))


def _rows(table: Table, row_format: str, device: torch.device) -> torch.Tensor:
    """Repeating a block is far quicker than quantising every row."""
    shape = (min(table.rows, _PATTERN_ROWS), table.dim)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    (block,) = QuantizedEmbedding.from_float([Table(*shape)], row_format, [values]).rows()
    data = memory.allocate((table.rows, block.shape[1]), torch.uint8, device)
    for piece in data.split(len(block)):
        piece.copy_(block[: len(piece)])
    return data


def _module(
    name: str,
    tables: Sequence[Table],
    row_format: str,
    rows: Sequence[torch.Tensor],
    options: QuantizedOptions,
) -> _Module:
    dtype, device = DTYPES[options.output_dtype], rows[0].device
    if name == "tbegen":
        return QuantizedEmbedding(
            tables, row_format, rows, pooling=options.pooling, output_dtype=dtype
        )
    names: Any = adapter
    if name == "fbgemm":
        names = _import_fbgemm()
        if any(table.dim * names.SparseType(row_format).bit_rate() % 8 for table in tables):
            raise Unavailable("it needs rows that end on a whole byte")
    location = names.EmbeddingLocation["HOST" if device.type == "cpu" else "DEVICE"]
    module = names.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", table.rows, table.dim, names.SparseType(row_format), location) for table in tables],
        pooling_mode=names.PoolingMode[options.pooling.upper()],
        output_dtype=names.SparseType.from_dtype(dtype),
        device=device,
    )
    module.initialize_weights()
    for (padded, _), data in zip(module.split_embedding_weights(False), rows, strict=True):
        padded[:, : data.shape[1]] = data
    filled: _Module = module
    return filled


def _import_fbgemm() -> Any:
    try:
        return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    except Exception as error:  # absent, or a wheel for another torch
        raise Unavailable(f"fbgemm_gpu does not load ({str(error)[:200]})") from None


def _agreed_output(case: str, outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    leader, expected = next(iter(outputs.items()))
    allowed = (1e-5 + torch.finfo(expected.dtype).eps) * expected.float().norm()
    for name, output in outputs.items():
        if not (error := (output.float() - expected.float()).norm()) <= allowed:
            raise Disagreement(
                f"{case}: the lookups of {name} and {leader} differ by {error:.3g} in norm, where "
                f"{allowed:.3g} is allowed, so their times cannot be compared; run `tbegen verify`"
            )
    return expected
