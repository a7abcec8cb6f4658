"""Whether nvcc's code can be built for the GPUs, and run by their driver."""

import re
from collections.abc import Collection

from tbegen.errors import BuildError
from tbegen.toolchain import probe, tools

_ELSEWHERE = "To build for another machine, hide this one's GPUs with CUDA_VISIBLE_DEVICES=''"


def require_suitable_nvcc(architectures: Collection[str]) -> None:
    """Otherwise the build fails with nvcc's terse words, or the first launch with the driver's."""
    path = str(tools.nvcc())
    found = re.search(r"release (\d+)\.(\d+)", tools.output([path, "--version"]))
    if not found:
        raise BuildError(f"{path} does not tell its release; point CUDA_HOME at a CUDA toolkit")
    release, name = (int(found[1]), int(found[2])), f"nvcc {found[1]}.{found[2]} ({path})"
    known = sorted(map(_number, tools.output([path, "--list-gpu-code"]).split()))
    if unknown := sorted(set(map(_number, architectures)) - set(known)):
        age = "an older" if unknown[0] < known[0] else "a newer"
        raise BuildError(
            f"{name} cannot build for sm_{unknown[0]}, only for GPUs from sm_{known[0]} to "
            f"sm_{known[-1]}; point CUDA_HOME at {age} CUDA toolkit, or leave that GPU out of "
            "TORCH_CUDA_ARCH_LIST"
        )
    driver = probe.driver_version()
    if driver is None or release <= driver:
        return
    problem = f"{name} is newer than the GPU's driver, which supports CUDA {driver[0]}.{driver[1]}"
    if release[0] > driver[0]:
        raise BuildError(
            f"{problem}; point CUDA_HOME at a CUDA {driver[0]} toolkit, or upgrade the driver. "
            + _ELSEWHERE
        )
    # Within a major release, an older driver runs machine code but cannot compile newer PTX.
    machine_code = [_number(code) for code in architectures if code.startswith("sm_")]
    for gpu in probe.visible_gpus():
        own = int(gpu.replace(".", ""))
        if not any(code // 10 == own // 10 and code <= own for code in machine_code):
            raise BuildError(
                f"{problem} and cannot compile its PTX; add {gpu} to TORCH_CUDA_ARCH_LIST, or "
                f"upgrade the driver. {_ELSEWHERE}"
            )


def _number(architecture: str) -> int:
    return int(re.sub(r"\D", "", architecture))
