"""Time variants of a spec's kernels on this machine, and keep the fastest for later builds."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import torch

from tbegen import resources
from tbegen.benchmark import environment
from tbegen.benchmark.results import Disagreement, Results, require_writable
from tbegen.errors import SpecError
from tbegen.spec import Signature
from tbegen.spec.loading import load_signatures
from tbegen.spec.signature import TARGETS
from tbegen.spec.validation import MAX_ROWS, whole_number
from tbegen.toolchain.tuning import Choices, Constants, DamagedTuning, TuningFile, spelled
from tbegen.tuner import ROUNDS, Options, Outcome, report, tune

# Fewer would say nothing about the noise.
_FEWEST_ROUNDS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("spec", type=Path, nargs="?", help="a YAML file of signatures")
    action.add_argument("--reset", action="store_true", help="forget this machine's choices")
    parser.add_argument(
        "--backend",
        choices=("auto", *TARGETS),
        default="auto",
        help="what to tune; the default, auto, is each of the spec's targets that can run here",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="also write the measurements as JSON"
    )
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help="change no choice")
    usual = ", ".join(f"{rounds} for {target}" for target, rounds in ROUNDS.items())
    parser.add_argument(
        "--rounds", type=int, help=f"timed steps for each variant and case (default: {usual})"
    )
    parser.add_argument("--max_rows", "--max-rows", type=int, help="cap each table's rows")
    parser.add_argument("--max_batch_size", "--max-batch-size", type=int, help="cap the batch size")


def run(args: argparse.Namespace) -> int:
    if args.reset:
        _reset(TARGETS if args.backend == "auto" else [args.backend], args.dry_run)
        return 0
    options = _options(args)
    work = _signatures_by_file(load_signatures(args.spec), args.backend)
    # Whatever could refuse the results does so before the wait.
    earlier = {file: _earlier(file) for file in work}
    if args.output:
        require_writable(args.output)
    try:
        outcomes = {file: tune(own, file.target, options) for file, own in work.items()}
    except Disagreement as error:
        print(f"tbegen: {error}", file=sys.stderr)
        return 1
    except (MemoryError, torch.OutOfMemoryError):
        raise SpecError(
            "there is no room for the tables to tune on; free some memory, or set --max_rows"
        ) from None
    for file, outcome in outcomes.items():
        print(f"{file.target}: {file.model}")
        report.show(outcome)
        timed = {name for knob in outcome.knobs for name in knob.names}
        kept = {name: value for name, value in earlier[file].items() if name not in timed}
        constants = {**kept, **outcome.chosen}
        if args.dry_run:
            print(f"Later builds for {file.target} would use {spelled(constants)}")
        else:
            file.write(Choices(constants, resources.digest()))
            print(f"Later builds for {file.target} use {spelled(constants)} ({file.path})")
    if args.output:
        _results(outcomes, options).save(args.output)
    return 0


def _reset(targets: Sequence[str], dry_run: bool) -> None:
    files = [file for file in map(TuningFile.of, targets) if file and file.exists()]
    for file in files:
        if not dry_run:
            file.remove()
        print("Would remove" if dry_run else "Removed", file.path)
    if not files:
        print(f"This machine is not tuned for {' or '.join(targets)}")


def _options(args: argparse.Namespace) -> Options:
    def checked(name: str, low: int, high: int) -> int | None:
        value = getattr(args, name)
        return None if value is None else whole_number(f"--{name}", value, low, high)

    caps = (checked(name, 1, MAX_ROWS) for name in ("max_rows", "max_batch_size"))
    return Options(checked("rounds", _FEWEST_ROUNDS, 10_000), *caps)


def _signatures_by_file(
    signatures: Sequence[Signature], backend: str
) -> dict[TuningFile, list[Signature]]:
    work = {}
    for target in TARGETS:
        own = [s for s in signatures if target in (s.targets if backend == "auto" else [backend])]
        if not own:
            continue
        file = TuningFile.of(target)
        if file and (target != "cuda" or torch.cuda.is_available()):
            work[file] = own
        elif work or any("cuda-emulator" in s.targets for s in signatures if backend == "auto"):
            print("Not tuning cuda, because torch finds no CUDA device", file=sys.stderr)
        else:
            raise SpecError(
                "cannot tune cuda, because torch finds no CUDA device; run this on the machine "
                "that has the GPU, with a CUDA build of torch"
            )
    return work


def _earlier(file: TuningFile) -> Constants:
    try:
        choices = file.read()
    except DamagedTuning:
        return {}
    return choices.constants if choices else {}


def _results(outcomes: Mapping[TuningFile, Outcome], options: Options) -> Results:
    results = Results("tune", attrs.asdict(options), environment.describe())
    for file, outcome in outcomes.items():
        results.facts[f"chosen for {file.target}"] = spelled(outcome.chosen)
        results.measurements += report.measurements(outcome)
    return results
