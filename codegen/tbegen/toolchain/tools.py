"""The programs that a build runs."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from tbegen.errors import BuildError
from tbegen.toolchain.probe import NO_NVCC, find_nvcc

_DIAGNOSTIC = re.compile(
    r"\berror\b *(#\S+ *)?:|\bfatal\b *:|undefined reference|multiple definition|cannot find -l"
    r"|No space left on device",
    re.IGNORECASE,
)


def compiler() -> list[str]:
    """The C++ compiler's command: CXX, or the first of the usual names on the PATH."""
    if given := os.environ.get("CXX", "").strip():
        try:
            program, *arguments = [given] if shutil.which(given) else shlex.split(given)
        except ValueError:
            program, arguments = given, []
        if path := shutil.which(program):
            return [str(Path(path).absolute()), *arguments]
        raise BuildError(
            f"CXX is {given!r}, which is not a program; point it at a C++ compiler, such as g++ "
            "or clang++, or unset it"
        )
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [str(Path(path).absolute())]
    raise BuildError(
        "no C++ compiler (c++, g++ or clang++) is on the PATH; install one, for example with "
        "`apt-get install g++`, or point CXX at one"
    )


def nvcc() -> Path:
    if path := find_nvcc():
        return path
    raise BuildError(NO_NVCC)


def cmake() -> Path:
    return _from_wheel("cmake", "CMAKE_BIN_DIR")


def ninja() -> Path:
    return _from_wheel("ninja", "BIN_DIR")


def output(command: list[str], source: str = "", remedy: str = "") -> str:
    """What a tool prints in answer to a short question."""
    try:
        result = subprocess.run(
            command, input=source, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{command[0]} does not run ({error}); install it again") from None
    if result.returncode != 0:
        cause = first_diagnostic(result.stderr).strip() or f"exit status {result.returncode}"
        remedy = remedy or "install it again, or use another"
        raise BuildError(f"{command[0]} does not work ({cause}); {remedy}")
    return result.stdout


def first_diagnostic(log: str) -> str:
    lines = [line for line in log.splitlines() if line.strip() and not line.startswith("$ ")]
    for index, line in enumerate(lines):
        if _DIAGNOSTIC.search(line) and not line.startswith("CMake Error"):
            return f"  {line.strip()[:500]}"
        if line.startswith("CMake Error"):
            rest = lines[index + 1 :]
            # When CMake's trial of the compiler fails, the compiler's own words say more.
            if found := next(filter(_DIAGNOSTIC.search, rest), None):
                return f"  {found.strip()[:500]}"
            end = next((n for n, text in enumerate(rest) if not text.startswith(" ")), len(rest))
            return "\n".join(rest[: min(end, 8)] or [f"  {line}"])
    return "\n".join(f"  {line[:500]}" for line in lines[-5:])


def _from_wheel(name: str, folder_attribute: str) -> Path:
    """The program in its wheel, which need not be on the PATH, or else the system's."""
    try:
        folder = getattr(importlib.import_module(name), folder_attribute, None)
    except ImportError:
        folder = None
    if path := (folder and shutil.which(name, path=folder)) or shutil.which(name):
        return Path(path).absolute()
    raise BuildError(f"{name} is not installed; run `pip install {name}`")
