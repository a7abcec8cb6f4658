"""Run a benchmark, draw its results, or compare two runs."""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from tbegen.benchmark import BENCHMARKS, display, environment, options
from tbegen.benchmark.results import Disagreement, Recorder, Results, require_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in BENCHMARKS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument(
            "-o", "--output", type=Path, metavar="FILE", help="also write the results as JSON"
        )
        options.add_flags(command, _module(name).Config)
        command.set_defaults(action=_measure, benchmark=name)


def run(args: argparse.Namespace) -> int:
    status: int = args.action(args)
    return status


def _module(name: str) -> Any:
    return importlib.import_module(f"tbegen.benchmark.{name}")


def _measure(args: argparse.Namespace) -> int:
    module = _module(args.benchmark)
    config = options.resolve(module.Config, args.yaml_config, vars(args))
    if args.print_config:
        print(options.to_yaml(options.nested(config)), end="")
        return 0
    if args.output:
        require_writable(args.output)
    results = Results(args.benchmark, options.nested(config), environment.describe())
    console = Console(stderr=True)
    progress = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    try:
        with progress:
            module.run(config, Recorder(results, progress))
    except Disagreement as error:
        print(f"tbegen: {error}", file=sys.stderr)
        return 1
    finally:
        display.show(results)
    if args.output:
        results.save(args.output)
    return 0
