"""Write readable sources and a CMake project for a spec, and print each namespace."""

import argparse
from pathlib import Path

from tbegen.compiler import plan
from tbegen.spec.loading import load_signatures
from tbegen.toolchain import generate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", type=Path, help="a YAML file of signatures")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the project's folder"
    )
    parser.add_argument(
        "--in-checkout",
        action="store_true",
        help="for a DIR in tbegen's checkout: refer to its csrc/ and cmake/, and copy nothing",
    )


def run(args: argparse.Namespace) -> int:
    plans = [plan(signature) for signature in load_signatures(args.spec)]
    generate(plans, args.output, in_checkout=args.in_checkout)
    print(*dict.fromkeys(each.manifest.namespace for each in plans), sep="\n")
    return 0
