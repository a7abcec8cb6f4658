"""The libraries that this process has loaded."""

import contextlib
import ctypes
import functools
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tbegen import forks
from tbegen.compiler import Manifest, Plan
from tbegen.compiler.manifest import INTERFACE
from tbegen.errors import BuildError
from tbegen.interrupts import uninterrupted
from tbegen.spec import Signature
from tbegen.toolchain import fakes, versions
from tbegen.toolchain.builder import Built, built_together, find_or_build
from tbegen.toolchain.loader_errors import cxx_runtime_remedy
from tbegen.toolchain.restore import restore_signature
from tbegen.toolchain.settings import Settings

_REBUILD = "build it again with `tbegen build`, or with `tbegen generate` and cmake"
_RECORD = re.compile(rb"tbegen-build torch=([\w.+]+) sanitize=([\w,-]*)")  # see cmake/record.cpp


class Library:
    """One signature's kernels, registered with torch as `torch.ops.<namespace>`."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.namespace = manifest.namespace
        self.ops: Any = getattr(torch.ops, manifest.namespace)

    @functools.cached_property
    def signature(self) -> Signature:
        """Equal to the one it was built from. Its optimizer's float values are placeholders."""
        return restore_signature(self.manifest)

    def __repr__(self) -> str:
        return f"<tbegen library {self.namespace} from {self.path}>"


_lock = forks.new_lock()
_by_namespace: dict[str, Library] = {}
_chosen: list[Library] = []  # by calls of `load`, latest first
_from_cache: list[Built] = []


def load(path: str | os.PathLike[str]) -> Library:
    """Load a built library. Modules that it can serve use it from now on."""
    with _lock:
        library = _load(Path(path).expanduser().absolute())
        _chosen[:] = [library, *(other for other in _chosen if other is not library)]
        return library


def library_for(plan: Plan, sums: bool = False) -> Library:
    """A library that serves `plan`: a loaded one, else a cached one, else a new one."""
    with _lock:
        for library in _chosen:
            if library.manifest.serves(plan.manifest, sums):
                return library
        settings = Settings.current(plan.signature.targets)
        for built in _from_cache:
            if built.serves(plan.manifest, settings, sums):
                return _by_namespace[built.manifest.namespace]
    built = find_or_build(plan, sums)  # outside the lock, so that other threads need not wait
    with _lock:
        library = _load(built.path)
        _from_cache.append(built)
        return library


def load_together(plans: Sequence[Plan], title: str) -> list[Library]:
    """These very plans' libraries, outside the cache. A module gets one only under `preferring`."""
    if missing := [plan for plan in plans if plan.manifest.namespace not in _by_namespace]:
        with built_together(missing, title) as paths, _lock:
            for path in paths:
                _load(path)
    return [_by_namespace[plan.manifest.namespace] for plan in plans]


@contextlib.contextmanager
def preferring(library: Library) -> Iterator[None]:
    """Modules that it can serve, and that are first used in this block, keep to this library."""
    with _lock:
        _chosen.insert(0, library)
        try:
            yield
        finally:
            _chosen.remove(library)


@uninterrupted()
def _load(path: Path) -> Library:
    data, manifest = _inspect(path)
    namespace = manifest.namespace
    if namespace not in _by_namespace:
        # torch.ops.load_library may have loaded it already, perhaps from another path.
        if not _is_registered(namespace):
            _open(path, data)
        if not _is_registered(namespace):
            raise BuildError(
                f"{path} was replaced after this process had loaded it; load the new library "
                "under another file name, or in a new process"
            )
        fakes.register(namespace, manifest)
        versions.register(namespace)
        _by_namespace[namespace] = Library(path, manifest)
    return _by_namespace[namespace]


def _is_registered(namespace: str) -> bool:
    return hasattr(getattr(torch.ops, namespace), "forward")


def _inspect(path: Path) -> tuple[bytes, Manifest]:
    """Check the file before the system's loader sees it, which a truncated one would crash."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise BuildError(f"{path} {problem}; pass the path of a .so file that tbegen has built")
    foreign = BuildError(f"{path} is not a tbegen library; pass a .so file that tbegen has built")
    try:
        with path.open("rb") as file:
            data = file.read(4)
            if not b"\x7fELF".startswith(data):
                raise foreign
            data += file.read()
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}; check its permissions") from None
    if _is_truncated(data):
        raise BuildError(f"{path} is truncated; copy it again, or {_REBUILD}")
    try:
        manifest = Manifest.find_in(data)
    except (KeyError, TypeError, ValueError):
        raise BuildError(f"{path} is damaged or from another tbegen release; {_REBUILD}") from None
    if manifest is None:
        raise foreign
    if manifest.interface != INTERFACE:
        raise BuildError(
            f"{path} is from another tbegen release: its interface is version "
            f"{manifest.interface}, and this release needs {INTERFACE}; {_REBUILD}"
        )
    return data, manifest


def _is_truncated(elf: bytes) -> bool:
    """A linker writes the table of sections last, and the 64-byte header says where it ends."""
    if len(elf) < 64:
        return True
    table_offset, entry_size, entries = struct.unpack_from("=40xQ10xHH", elf)
    return bool(len(elf) < table_offset + entry_size * entries)


def _open(path: Path, data: bytes) -> None:
    record = _RECORD.search(data)
    built_with, sanitizers = map(bytes.decode, record.groups()) if record else ("unknown", "")
    if "address" in sanitizers and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise BuildError(
            f"{path} was built with AddressSanitizer, which must be loaded first; start Python "
            "with LD_PRELOAD naming libasan.so and libstdc++.so, or unset TBEGEN_SANITIZE"
        )
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        if remedy := cxx_runtime_remedy(cause := error.__cause__ or error):
            raise BuildError(f"cannot load {path}: {cause}; {remedy}") from None
        raise BuildError(
            f"{path} was built with torch {built_with} and cannot be loaded under torch "
            f"{torch.__version__}: {cause}; on this machine and with this "
            f"torch, run `tbegen cache clear` if it is a cached library, and {_REBUILD}"
        ) from None
