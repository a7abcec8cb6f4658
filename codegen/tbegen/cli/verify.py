"""Check a spec's kernels against the float64 reference, and exit with 1 on a mismatch."""

import argparse
from pathlib import Path

from tbegen.spec.loading import load_signatures
from tbegen.verify import BACKENDS, verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", type=Path, help="a YAML file of signatures")
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        default="auto",
        help="what to check; the default, auto, is each of the spec's targets that can run here",
    )


def run(args: argparse.Namespace) -> int:
    status = 0
    for signature in load_signatures(args.spec):
        report = verify(signature, args.backend)
        print(report, flush=True)
        if not report.ok:
            status = 1
    return status
