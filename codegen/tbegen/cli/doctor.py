"""Check the compilers and the cache, and say what to do about any problem."""

import argparse
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from tbegen import resources
from tbegen.cli import version
from tbegen.errors import BuildError
from tbegen.toolchain import probe, tools
from tbegen.toolchain.builder import cached_libraries
from tbegen.toolchain.cache import Cache
from tbegen.toolchain.runner import first_diagnostic
from tbegen.toolchain.settings import Settings, compiling_is_forbidden

_TRIAL = "#include <optional>\nstd::optional<int> value;\n"
_REINSTALL = "install it again, or use another"
# As in cmake/TbegenSettings.cmake.
_FAST_MATH = re.compile("-ffast-math|-Ofast|-funsafe-math-optimizations|-ffinite-math-only")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    # The flag says whether the CPU target needs it.
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("tbegen", lambda: f"{version()} in {resources.ROOT}", True),
        ("Python", lambda: f"{platform.python_version()} ({sys.executable})", True),
        ("torch", _torch, True),
        ("compiler", _compiler, True),
        ("cmake", lambda: _version(tools.cmake()), True),
        ("ninja", lambda: _version(tools.ninja()), True),
        ("CPU", _cpu, True),
        ("cache", _cache, True),
        ("nvcc", lambda: _version(tools.nvcc(), marker="release"), False),
        ("CUDA", _cuda, False),
    ]
    status = 0
    for name, check, needed in checks:
        try:
            verdict, text = "ok", check()
        except BuildError as error:
            verdict, text = "PROBLEM" if needed else "note", str(error)
            status |= needed
        print(f"{verdict:8}{name:10}{text}")
    return status


def _torch() -> str:
    folder = Path(torch.__file__).parent
    if not (folder / "include/torch/csrc/stable/device.h").is_file():
        raise BuildError(f"{folder} lacks the stable ABI's headers; install torch 2.10 or later")
    return f"{torch.__version__} ({folder})"


def _compiler() -> str:
    _try_compiling()
    settings = Settings.current(["cpu"])
    if fast := _FAST_MATH.search(settings.cxx_flags):
        raise BuildError(
            f"CXXFLAGS holds {fast[0]}, which changes what optimizers compute; remove it"
        )
    try:
        flags = [f"-march={settings.march}", *shlex.split(settings.cxx_flags)]
    except ValueError as error:
        raise BuildError(f"CXXFLAGS is {settings.cxx_flags!r} ({error}); correct it") from None
    flags += [f"-fsanitize={settings.sanitize}"] if settings.sanitize else []
    _try_compiling(*flags, remedy="correct TBEGEN_MARCH, CXXFLAGS or TBEGEN_SANITIZE")
    return _version(*tools.compiler())


def _try_compiling(*flags: str, remedy: str = _REINSTALL) -> None:
    command = [*tools.compiler(), "-std=c++17", *flags, "-fsyntax-only", "-x", "c++", "-"]
    _output(command, _TRIAL, remedy)


def _cpu() -> str:
    settings = Settings.current(["cpu"])
    sanitizers = f", with the sanitizers {settings.sanitize}" if settings.sanitize else ""
    return f"{settings.platform}; building with -march={settings.march}{sanitizers}"


def _cache() -> str:
    cache = Cache.current()
    if compiling_is_forbidden():
        with cache.explaining("read"):
            cache.require_private(cache.root)
    else:
        with cache.locked("doctor"), cache.workspace("doctor"):
            pass
    forbidden = "; TBEGEN_NO_COMPILE is set" if compiling_is_forbidden() else ""
    return f"{cache.root} (libraries: {len(cached_libraries(cache))}){forbidden}"


def _cuda() -> str:
    architectures = ", ".join(Settings.current(["cuda"]).architectures)
    gpus = ", ".join(probe.visible_gpus())
    seen = f"GPUs of compute capability {gpus}" if gpus else "no GPU is visible"
    return f"{seen}; building for {architectures}"


def _version(*command: str | Path, marker: str = "") -> str:
    words = list(map(str, command))
    lines = _output([*words, "--version"]).splitlines()
    return f"{next((line for line in lines if marker in line), 'no version')} ({' '.join(words)})"


def _output(command: list[str], source: str = "", remedy: str = _REINSTALL) -> str:
    try:
        result = subprocess.run(
            command, input=source, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{command[0]} does not run ({error}); install it again") from None
    if result.returncode != 0:
        cause = first_diagnostic(result.stderr).strip() or f"exit status {result.returncode}"
        raise BuildError(f"{command[0]} does not work ({cause}); {remedy}")
    return result.stdout
