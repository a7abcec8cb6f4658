"""Builds, tests and benchmarks the CUDA back end, from a checkout, with no network.

    python bench/gpu/run.py -o DIR [--wheels WHEELS]    on a machine with a GPU, torch and nvcc
    python bench/gpu/run.py --make-wheels WHEELS        beforehand, where pip has an index
    python bench/gpu/run.py -o DIR --rehearse           on the emulator, at small sizes

DIR gets summary.md, log.txt and the benchmarks' JSON, each as soon as it is known. The exit status
is 1 if any job failed or ran out of time. This file imports only the standard library.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

# The modules of what pip would install beside torch, for tbegen and for the conformance suite.
REQUIREMENTS = (
    *("attrs", "cmake", "filelock", "jinja2", "ninja", "platformdirs", "rich", "ruamel.yaml"),
    *("hypothesis", "pytest", "safetensors", "xdist"),
)
SPECS = {
    "pooled": "optimizer: rowwise_adagrad\ndims: [16, 32, 64, 128]\n",
    "published_sgd": "optimizer: sgd\npooling: none\ndims: [128]\n",
    "published_adam": "optimizer: adam\npooling: none\ndims: [128]\n",
}
# Milliseconds a step on an H100, from corelib/dynamicemb/benchmark in NVIDIA's recsys-examples.
PUBLISHED_FBGEMM = {"published_sgd": 0.96, "published_adam": 1.35}
TARGETS = {"published_sgd": 0.64, "published_adam": 0.90}
TARGET_BANDWIDTH = 0.8

Word = str | Path


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    share: int
    """Of the time that is left, beside the later stages' shares."""
    jobs: dict[str, Sequence[Word]]
    """They run at the same time."""
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


def plan_stages(output: Path, scratch: Path, rehearse: bool) -> list[Stage]:
    """Timings come early, alone on the GPU; the stages that may use up their time come last."""
    backend = "cuda-emulator" if rehearse else "cuda"
    specs = {name: scratch / f"{name}.yaml" for name in SPECS}
    for name, path in specs.items():
        path.write_text(f"{SPECS[name]}targets: [{backend}]\n")
    tbegen = [sys.executable, "-m", "tbegen"]
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--backend", backend]
    verify: list[Word] = [*tbegen, "verify", specs["pooled"], "--backend", backend]
    bad_input = [*pytest, "tests/conformance/test_conformance_bad_input.py", "-k", "bad_id"]
    workers = ["--numprocesses", str(max(1, len(os.sched_getaffinity(0)) * 3 // 4))]
    conformance = [*pytest, "tests/conformance", "--verbose", "--tb=short"]

    machine: dict[str, Sequence[Word]] = {"doctor": [*tbegen, "doctor"]}
    small = []
    if rehearse:
        small = ["--device", "cpu", "--backend", backend, "--max_rows", "200"]
        small += ["--max_batch_size", "4", "--batches", "2", "--warmup", "1"]
        conformance += ["-k", "test_a_batch_without_ids"]
        sanitizers: dict[str, Sequence[Word]] = {}  # the emulator checks as it runs
    else:
        machine["nvidia-smi"] = ["nvidia-smi"]
        conformance += workers
        sanitizers = {
            "memcheck": sanitized("memcheck", verify),
            "memcheck of bad ids": sanitized("memcheck", bad_input),
            "initcheck": sanitized("initcheck", verify),
            "racecheck": sanitized("racecheck", verify),
            "synccheck": sanitized("synccheck", verify),
        }

    def benchmark(name: str) -> Stage:
        files: list[Word] = [
            "--yaml_config",
            HERE / f"{name}.yaml",
            "--output",
            output / f"{name}.json",
        ]
        return Stage(
            name,
            40 if name == "pooled" else 25,
            {"bench": [*tbegen, "bench", "tbe", *files, *small]},
        )

    builds = {name: [*tbegen, "build", str(path), "--report"] for name, path in specs.items()}
    return [
        Stage("machine", 25, machine),
        Stage("build", 90, {**builds}),
        *map(benchmark, SPECS),
        Stage("verify", 40, {"pooled": verify}),
        Stage("conformance", 230, {"pytest": conformance}, {"OMP_NUM_THREADS": "2"}),
        # torch's allocator would hide an access that lands in a neighbouring tensor.
        Stage("compute-sanitizer", 95, sanitizers, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
    ]


def sanitized(tool: str, command: Sequence[Word]) -> list[Word]:
    beside_nvcc = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    places = os.pathsep.join([*os.get_exec_path(), str(beside_nvcc)])
    program = shutil.which("compute-sanitizer", path=places) or "compute-sanitizer"
    # The other two must also see torch's kernels, which allocate and fill the tensors.
    only_ours = ["--kernel-name", "kns=tbegen"] if tool in ("racecheck", "synccheck") else []
    flags = ["--tool", tool, "--error-exitcode", "1", "--target-processes", "application-only"]
    return [program, *flags, *only_ours, *command]


def run_stage(
    stage: Stage, seconds: float, environment: dict[str, str], log: Path
) -> dict[str, str]:
    """Each job's outcome. Its output is added to `log`, even if it is stopped."""
    deadline, outcomes = time.monotonic() + seconds, {}
    with contextlib.ExitStack() as stack:
        running = {}
        for name, command in stage.jobs.items():
            text = stack.enter_context(tempfile.TemporaryFile())
            stack.callback(append_output, log, f"{stage.name}: {name}", command, text)
            try:
                running[name] = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=environment | stage.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=text,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                outcomes[name] = f"FAILED to start: {error.strerror}"
            else:
                stack.callback(stop, running[name])
        for name, process in running.items():
            try:
                status = process.wait(max(deadline - time.monotonic(), 0))
                outcomes[name] = f"FAILED with status {status}" if status else "ok"
            except subprocess.TimeoutExpired:
                outcomes[name] = f"TIMED OUT after {seconds:.0f} s"
    return outcomes


def stop(process: "subprocess.Popen[bytes]") -> None:
    """With its children. An interrupt comes first, at which pytest prints its failures so far."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(2)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def append_output(log: Path, title: str, command: Sequence[Word], text: IO[bytes]) -> None:
    text.seek(0)
    with log.open("ab") as file:
        file.write(f"\n==== {title}\n$ {shlex.join(map(str, command))}\n".encode() + text.read())


def figures(output: Path) -> list[str]:
    """The measurements that have targets, from whichever benchmarks have finished."""
    lines = []
    for name in SPECS:
        path = output / f"{name}.json"
        for each in json.loads(path.read_text())["measurements"] if path.exists() else []:
            key = each["case"], each["contender"], each["metric"]
            if key == ("published", "tbegen", "step"):
                lines.append(
                    f"- {name}: a step took {each['p50']:.3f} ms. The target on an H100 is "
                    f"{TARGETS[name]:.2f} ms. FBGEMM's {PUBLISHED_FBGEMM[name]:.2f} ms is as "
                    "NVIDIA published it, and was not measured in this run."
                )
            if key[0].startswith("uniform") and key[1:] == ("tbegen", "forward"):
                lines.append(
                    f"- The {key[0]} pooled forward reached {each['floor'] / each['p50']:.0%} of "
                    f"the measured copy bandwidth. The target is {TARGET_BANDWIDTH:.0%}."
                )
    return lines


def package_of(module: str) -> str:
    return "pytest-xdist" if module == "xdist" else module


def is_installed(module: str) -> bool:
    if module in ("cmake", "ninja") and shutil.which(module):
        return True
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # of its parent
        return False


def make_wheels(folder: Path, python_version: str) -> int:
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 27, 17)]
    target = ["--only-binary=:all:", "--python-version", python_version, *platforms]
    packages = map(package_of, REQUIREMENTS)
    pip = [sys.executable, "-m", "pip", "download", *target, "--platform=manylinux2014_x86_64"]
    return subprocess.run([*pip, "--dest", str(folder), *packages], check=False).returncode


def provide_requirements(wheels: Path | None, site: Path) -> None:
    """Installs what this Python lacks into `site`, and leaves the Python as it is."""
    missing = [package_of(module) for module in REQUIREMENTS if not is_installed(module)]
    if missing and wheels is None:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; pass --wheels (see --help)")
    if missing:
        flags = ["--quiet", "--no-index", "--find-links", str(wheels), "--target", str(site)]
        if subprocess.run([sys.executable, "-m", "pip", "install", *flags, *missing]).returncode:
            sys.exit(f"{wheels} cannot supply {', '.join(missing)}; fill it with --make-wheels")


def run_all(args: argparse.Namespace, scratch: Path) -> int:
    deadline, output = time.monotonic() + args.seconds, args.output.resolve()
    provide_requirements(args.wheels, scratch / "site")
    paths = [ROOT / "codegen", scratch / "site", os.environ.get("PYTHONPATH")]
    environment = {"TBEGEN_CACHE_DIR": str(scratch / "cache"), **os.environ}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    environment |= {"PYTHONUNBUFFERED": "1"}
    stages = plan_stages(output, scratch, args.rehearse)
    if unknown := set(args.stages or ()) - {stage.name for stage in stages}:
        sys.exit(f"there is no stage {min(unknown)}; use {', '.join(s.name for s in stages)}")
    stages = [stage for stage in stages if stage.name in (args.stages or [stage.name])]

    output.mkdir(parents=True, exist_ok=True)
    for name in ("log.txt", *(f"{name}.json" for name in SPECS)):
        (output / name).unlink(missing_ok=True)
    title = (
        "A rehearsal on the emulator, whose times mean nothing" if args.rehearse else "A GPU run"
    )
    lines = [f"# {title}", "", "| Stage | Seconds | Job | Outcome |", "|---|---|---|---|"]
    passed = True
    for index, stage in enumerate(stages):
        start = time.monotonic()
        seconds = (deadline - start) * stage.share / sum(later.share for later in stages[index:])
        outcomes = run_stage(stage, seconds, environment, output / "log.txt")
        passed &= all(outcome == "ok" for outcome in outcomes.values())
        for job, outcome in (outcomes or {"": "needs a GPU"}).items():
            lines.append(f"| {stage.name} | {time.monotonic() - start:.0f} | {job} | {outcome} |")
            print(lines[-1], flush=True)
        (output / "summary.md").write_text("\n".join([*lines, "", *figures(output), ""]))
    print("", title, *figures(output), f"The results and the log are in {output}", sep="\n")
    return 0 if passed else 1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("-o", "--output", type=Path, metavar="DIR", help="for the results")
    action.add_argument("--make-wheels", type=Path, metavar="WHEELS", help="download, and exit")
    parser.add_argument("--python-version", default="3.12", help="that --make-wheels is for")
    parser.add_argument("--wheels", type=Path, help="supplies the packages that are missing")
    parser.add_argument("--rehearse", action="store_true", help="use the emulator")
    parser.add_argument("--stages", nargs="+", metavar="STAGE", help="run only these")
    parser.add_argument("--seconds", type=float, default=570, help="for all stages (default: 570)")
    args = parser.parse_args()
    if args.make_wheels:
        return make_wheels(args.make_wheels, args.python_version)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that running jobs are stopped
    with tempfile.TemporaryDirectory(prefix="tbegen-gpu-") as scratch:
        return run_all(args, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
