"""Finds compilers, runs CMake and ninja, and caches and loads what they build."""

from tbegen.toolchain.builder import build
from tbegen.toolchain.library import Library, library_for, load
from tbegen.toolchain.probe import find_nvcc
from tbegen.toolchain.project import generate

__all__ = ["Library", "build", "find_nvcc", "generate", "library_for", "load"]
