"""Times a training step through FBGEMM's interface, and the same step without the adapter."""

import argparse
import statistics
from pathlib import Path

import attrs
import torch

from tbegen.benchmark import display, environment, options, timing
from tbegen.benchmark.batches import make_batches
from tbegen.benchmark.contenders import Contender, Setup, fused
from tbegen.benchmark.groups import MachineOptions, TimingOptions
from tbegen.benchmark.results import Measurement, Results
from tbegen.benchmark.tbe import require_agreement
from tbegen.benchmark.workloads import Workload, WorkloadOptions
from tbegen.compat import fbgemm
from tbegen.optim import RowwiseAdagrad


@attrs.frozen
class Config:
    workloads: WorkloadOptions
    machine: MachineOptions
    timing: TimingOptions


def adapter(setup: Setup) -> Contender:
    """With FBGEMM's defaults, the WARNING bounds check among them."""
    place = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    if setup.device.type == "cuda":
        place = (fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, *place) for table in setup.tables],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
    )
    return Contender(module.split_embedding_weights(), module)


def measure(workload: Workload, device: torch.device, turns: TimingOptions, found: Results) -> None:
    setup = Setup(workload.table_specs(), RowwiseAdagrad(), "sum", torch.float32, device, "auto")
    contenders = {"tbegen": fused(setup), "adapter": adapter(setup)}
    for target, source in zip(*(contenders[n].weights for n in ("adapter", "tbegen")), strict=True):
        target.copy_(source)
    count = turns.warmup + turns.batches
    batches = [ids.to(device) for ids in make_batches(workload, count, turns.seed)]
    width = sum(table.dim for table in setup.tables)
    generator = torch.Generator().manual_seed(turns.seed)
    grad = torch.randn(workload.batch_size, width, generator=generator).to(device)
    require_agreement(workload.name, contenders, batches[0], grad)

    clock, marks = timing.Clock(device), {name: [] for name in contenders}
    with timing.no_collections():
        for name, index in timing.in_turn(list(marks), range(count), turns.batches_per_turn):
            start = clock.mark()
            contenders[name].forward(*batches[index]).backward(grad)
            marks[name].append((start, clock.mark()))
    steps = {n: [clock.milliseconds(*pair) for pair in marks[n][turns.warmup :]] for n in marks}
    found.measurements += [Measurement(workload.name, n, "step", steps[n]) for n in steps]
    added = statistics.median(
        a / b - 1 for a, b in zip(steps["adapter"], steps["tbegen"], strict=True)
    )
    found.notes.append(f"{workload.name}: batch by batch, the adapter adds a median {added:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-o", "--output", type=Path, help="also write the results as JSON")
    options.add_flags(parser, Config)
    args = parser.parse_args()
    path = args.yaml_config or Path(__file__).with_suffix(".yml")
    config = options.resolve(Config, path, vars(args))
    if args.print_config:
        print(options.to_yaml(options.nested(config)), end="")
        return
    found = Results("fbgemm_adapter", options.nested(config), environment.describe())
    with config.machine.applied() as device:
        found.facts["threads"] = torch.get_num_threads()
        for workload in config.workloads.selected("sum"):
            measure(workload, device, config.timing, found)
    display.show(found)
    if args.output:
        found.save(args.output)


if __name__ == "__main__":
    main()
