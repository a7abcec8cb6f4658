"""Native libraries that depend on no signature."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tbegen import resources
from tbegen.errors import BuildError
from tbegen.toolchain.builder import use_runtimes
from tbegen.toolchain.cache import Cache, Entry
from tbegen.toolchain.loader_errors import cxx_runtime_remedy
from tbegen.toolchain.project import require_buildable, write_files
from tbegen.toolchain.runner import LOG, run_build
from tbegen.toolchain.settings import Settings, compiling_is_forbidden, short_digest

_registered: set[str] = set()


def standalone_library(name: str, definitions: Mapping[str, str]) -> ctypes.CDLL:
    """`tbegen_<name>.so`, as cmake/standalone builds it. It is compiled on first use."""
    return _loaded(Cache.current(), Settings.current(()), name, tuple(definitions.items()))


def standalone_ops(name: str, definitions: Mapping[str, str]) -> Any:
    """The ops that such a library registers under its own name."""
    entry = _found(Cache.current(), Settings.current(()), name, tuple(definitions.items()))
    if name not in _registered:  # a second copy could not register its ops
        _opened(entry)
        _registered.add(name)
    return getattr(torch.ops, f"tbegen_{name}")


def device_cache_ops(target: str) -> Any:
    """The ops of csrc/cache, for "cuda" or "cuda-emulator"."""
    name = _device_cache_name(target)
    if name not in _registered:  # a second copy could not register its ops
        _opened(build_device_cache(target))
        _registered.add(name)
    return getattr(torch.ops, f"tbegen_{name}")


def build_device_cache(target: str) -> Entry:
    settings = Settings.current([target])
    return _entry(Cache.current(), settings, _device_cache_name(target), (), [target])


def _device_cache_name(target: str) -> str:
    return f"cache_{target.replace('-', '_')}"


@functools.cache
def _loaded(
    cache: Cache, settings: Settings, name: str, definitions: tuple[tuple[str, str], ...]
) -> ctypes.CDLL:
    return _opened(_entry(cache, settings, name, definitions))


def _entry(
    cache: Cache,
    settings: Settings,
    name: str,
    definitions: tuple[tuple[str, str], ...],
    targets: Sequence[str] = (),
) -> Entry:
    """The library is linked with the runtimes of `targets`."""
    folder = cache.runtimes / f"{name}-{short_digest(resources.digest(), settings, definitions)}"
    return cache.intact(folder) or _build(cache, settings, name, dict(definitions), folder, targets)


_found = functools.cache(_entry)


def _opened(entry: Entry) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(entry.artifact))
    except OSError as error:
        remedy = cxx_runtime_remedy(error) or "run `tbegen cache clear` to have it rebuilt"
        raise BuildError(f"cannot load {entry.artifact}: {error}; {remedy}") from None


def _build(
    cache: Cache,
    settings: Settings,
    name: str,
    definitions: dict[str, object],
    folder: Path,
    targets: Sequence[str],
) -> Entry:
    library = f"tbegen_{name}.so"
    if compiling_is_forbidden():
        flags = "--device-cache`" if targets else "--store dram` or `--store rocksdb`"
        raise BuildError(
            f"the cache in {cache.root} has no intact {library}, and TBEGEN_NO_COMPILE forbids "
            f"building one; build it beforehand with `tbegen build SPEC {flags}"
        )
    require_buildable(cache.root)
    with cache.locked(folder.name):
        if entry := cache.intact(folder):
            return entry
        with cache.workspace(folder.name) as project:
            lists = resources.ROOT / "cmake" / "standalone" / "CMakeLists.txt"
            write_files(project, {lists.name: lists.read_bytes()})
            if targets:
                definitions |= use_runtimes(cache, targets, project)
            run_build(project, library, settings, {**definitions, "TBEGEN_LIBRARY": name})
            staged = project / name
            staged.mkdir()
            (project / "build" / library).rename(staged / library)
            (project / LOG).rename(staged / LOG)
            return cache.publish(staged, library, folder)
