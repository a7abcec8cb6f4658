"""What each CUDA kernel uses, as ptxas printed it into a build's log."""

import re
import shutil
import subprocess
from collections.abc import Sequence

import attrs

_KERNEL = re.compile(
    r"Compiling entry function '(?P<name>\S+)' for '(?P<architecture>\w+)'\n"
    r"(?:.*\n)*?.*Function properties for (?P=name)\n"
    r" *(?P<stack>\d+) bytes stack frame, (?P<stores>\d+) bytes spill stores, "
    r"(?P<loads>\d+) bytes spill loads\n"
    r".*Used (?P<registers>\d+) registers(?:.* (?P<shared>\d+) bytes smem)?"
)


@attrs.frozen
class KernelUsage:
    """Sizes are in bytes. Shared memory that a launch asks for is not included."""

    kernel: str
    architecture: str
    registers: int
    shared_memory: int
    stack: int
    spill_stores: int
    spill_loads: int


def kernel_usage(log: str) -> list[KernelUsage]:
    found = list(_KERNEL.finditer(log))
    names = _demangled([match["name"] for match in found])
    counts = ("registers", "shared", "stack", "stores", "loads")
    return [
        KernelUsage(name, match["architecture"], *(int(match[key] or 0) for key in counts))
        for name, match in zip(names, found, strict=True)
    ]


def _demangled(symbols: Sequence[str]) -> Sequence[str]:
    """Names without parameters or namespaces. Without binutils' c++filt they stay as they are."""
    program = shutil.which("c++filt")
    if not program or not symbols:
        return symbols
    result = subprocess.run(
        [program, "--no-params"], input="\n".join(symbols), capture_output=True, text=True
    )
    if result.returncode != 0:
        return symbols
    return re.sub(r"(\w+|\(anonymous namespace\))::", "", result.stdout).splitlines()
