"""The programs that a build runs."""

import importlib
import os
import shlex
import shutil
from pathlib import Path

from tbegen.errors import BuildError
from tbegen.toolchain.probe import NO_NVCC, find_nvcc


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


def _from_wheel(name: str, folder_attribute: str) -> Path:
    """The program in its wheel, which need not be on the PATH, or else the system's."""
    try:
        folder = getattr(importlib.import_module(name), folder_attribute, None)
    except ImportError:
        folder = None
    if path := (folder and shutil.which(name, path=folder)) or shutil.which(name):
        return Path(path).absolute()
    raise BuildError(f"{name} is not installed; run `pip install {name}`")
