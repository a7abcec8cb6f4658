"""Native libraries that depend on no signature and are called through ctypes."""

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path

from tbegen import resources
from tbegen.errors import BuildError
from tbegen.toolchain.cache import Cache, Entry
from tbegen.toolchain.loader_errors import cxx_runtime_remedy
from tbegen.toolchain.project import require_buildable, write_files
from tbegen.toolchain.runner import run_build
from tbegen.toolchain.settings import Settings, compiling_is_forbidden, short_digest


def standalone_library(name: str, definitions: Mapping[str, str]) -> ctypes.CDLL:
    """`tbegen_<name>.so`, as cmake/standalone builds it. It is compiled on first use."""
    return _loaded(Cache.current(), Settings.current(()), name, tuple(definitions.items()))


@functools.cache
def _loaded(
    cache: Cache, settings: Settings, name: str, definitions: tuple[tuple[str, str], ...]
) -> ctypes.CDLL:
    folder = cache.runtimes / f"{name}-{short_digest(resources.digest(), settings, definitions)}"
    entry = cache.intact(folder) or _build(cache, settings, name, dict(definitions), folder)
    try:
        return ctypes.CDLL(str(entry.artifact))
    except OSError as error:
        remedy = cxx_runtime_remedy(error) or "run `tbegen cache clear` to have it rebuilt"
        raise BuildError(f"cannot load {entry.artifact}: {error}; {remedy}") from None


def _build(
    cache: Cache, settings: Settings, name: str, definitions: dict[str, str], folder: Path
) -> Entry:
    library = f"tbegen_{name}.so"
    if compiling_is_forbidden():
        raise BuildError(
            f"the cache in {cache.root} has no intact {library}, and TBEGEN_NO_COMPILE forbids "
            "building one; "
            "build it beforehand with `tbegen build SPEC --store dram` or `--store rocksdb`"
        )
    require_buildable(cache.root)
    with cache.locked(folder.name):
        if entry := cache.intact(folder):
            return entry
        with cache.workspace(folder.name) as project:
            lists = resources.ROOT / "cmake" / "standalone" / "CMakeLists.txt"
            write_files(project, {lists.name: lists.read_bytes()})
            run_build(project, library, settings, {**definitions, "TBEGEN_LIBRARY": name})
            staged = project / name
            staged.mkdir()
            (project / "build" / library).rename(staged / library)
            return cache.publish(staged, library, folder)
