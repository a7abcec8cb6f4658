"""Times the rebuild after an edit to an optimizer, beside g++ on one torch/extension.h include.

    python bench/build_time.py [--repeats 3]

It starts from an empty cache, and exits with 1 unless a rebuild takes under a quarter of g++'s
time. `tbegen build` is timed as a whole process, so it includes importing torch and tracing.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import torch

TARGET_RATIO = 0.25

SPEC = "optimizer: edited.py:Edited\npooling: sum\ndims: [64, 17]\ntargets: [cpu]\n"
OPTIMIZER = """\
import attrs, torch, tbegen

@attrs.frozen
class Edited(tbegen.Optimizer):
    lr: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.99
    m = tbegen.PerElement()

    def update(self, row):
        blend = self.beta1 * row.m + (1 - self.beta1) * row.grad
        row.weight -= self.lr * torch.sign(blend).clamp(max={edit})
        row.m = self.beta2 * row.m + (1 - self.beta2) * row.grad
"""


def seconds(command: list[str], folder: Path) -> float:
    environment = os.environ | {"TBEGEN_CACHE_DIR": str(folder / "cache")}
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def build(folder: Path, edit: int) -> float:
    (folder / "edited.py").write_text(OPTIMIZER.format(edit=edit + 1))
    return seconds([sys.executable, "-m", "tbegen", "build", "spec.yaml"], folder)


def compile_extension_header(folder: Path) -> float:
    (folder / "extension.cpp").write_text("#include <torch/extension.h>\n")
    include = Path(torch.__file__).parent / "include"
    paths = (include, include / "torch/csrc/api/include", sysconfig.get_path("include"))
    flags = ["-std=c++20", "-O2", "-fPIC", *(f"-I{path}" for path in paths)]
    return seconds(["g++", *flags, "-c", "extension.cpp"], folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    if repeats < 1:
        parser.error("--repeats must be 1 or more")

    rebuilds, hits, headers = [], [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "spec.yaml").write_text(SPEC)
        cold = build(folder, edit=0)
        for edit in range(1, repeats + 1):
            rebuilds.append(build(folder, edit))
            hits.append(build(folder, edit))
            headers.append(compile_extension_header(folder))

    compiler = subprocess.check_output(["g++", "-dumpfullversion"], text=True).strip()
    cores = len(os.sched_getaffinity(0))
    print(f"{platform.machine()}, {cores} cores, g++ {compiler}, torch {torch.__version__}")
    for label, times in {
        "tbegen build, empty cache": [cold],
        "tbegen build, after an edit": rebuilds,
        "tbegen build, cached": hits,
        "g++ -O2, only torch/extension.h": headers,
    }.items():
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"{label:34}{statistics.median(times):6.1f} s  (median of {len(times)}; {spread})")
    ratio = statistics.median(rebuilds) / statistics.median(headers)
    print(f"A rebuild takes {ratio:.2f} of g++'s time; the target is under {TARGET_RATIO}.")
    return 0 if ratio < TARGET_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
