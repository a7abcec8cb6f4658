"""Checkpoints: a folder with a manifest that lists parts, each a stream of chunks.

A save writes a new part and then renames a new manifest into place, so it happens at once or not
at all. docs/key-value.md gives the format.
"""

import contextlib
import hashlib
import os
import re
import struct
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from tbegen.kv import files
from tbegen.kv.engine import KeyValueEngine
from tbegen.kv.files import StoreError
from tbegen.kv.native import NativeStore
from tbegen.kv.table import require_schema

VERSION = 1
_MANIFEST = "manifest.json"
_PART = re.compile(r"rows-[0-9a-f]{32}\.bin")
_CHUNK = struct.Struct("<IIQ")  # kind, table, count
_DELETIONS, _ROWS, _SIGHTINGS = range(3)
_BLOCK_BYTES = 2 << 20


@attrs.frozen
class Saved:
    """What one call of `save` wrote."""

    incremental: bool
    rows: int
    deletions: int
    bytes: int


def save(engine: KeyValueEngine, folder: Path, incremental: bool) -> Saved:
    store, tables = engine.native, range(len(engine.tables))
    remedy = "any earlier checkpoint there is intact; free some space, or use another folder"
    with files.explained(f"save to {folder}", remedy):
        folder.mkdir(parents=True, exist_ok=True)
        with files.locked(folder):
            earlier = _listed_parts(folder)
            if earlier:
                _remove_parts_except(folder, earlier)  # those of saves that were killed
            else:
                _refuse_foreign_manifest(folder)
            incremental = (
                incremental
                and bool(earlier)
                and earlier[-1]["name"] == engine.last_saved
                and all(_has_size(folder, part) for part in earlier)
                and all(store.deletions(table) is not None for table in tables)
            )
            path = folder / f"rows-{uuid.uuid4().hex}.bin"
            try:
                part, saved = _write_part(store, path, incremental)
                parts = [*earlier, part] if incremental else [part]
                step, seed = engine.clock
                body = {"schema": engine.store.schema, "step": step, "seed": seed, "parts": parts}
                files.write_record(folder / _MANIFEST, VERSION, body)
            except BaseException:
                if all(part["name"] != path.name for part in _listed_parts(folder)):
                    path.unlink(missing_ok=True)
                raise
            _mark_saved(engine, parts)
            _remove_parts_except(folder, parts)
    return saved


def load(engine: KeyValueEngine, folder: Path) -> None:
    remedy = "pass a folder in which save() has finished"
    with (
        files.explained(f"load a checkpoint from {folder}", remedy),
        files.locked(folder, shared=True),
    ):
        body = files.read_record(folder / _MANIFEST, VERSION)
        require_schema(engine.store.schema, body["schema"], f"the checkpoint in {folder}")
        parts = body["parts"]
        for part in parts:
            _verify(folder, part)
        engine.is_half_loaded = True
        engine.native("clear")
        engine.set_clock(body["step"], body["seed"])
        for part in parts:
            _read_part(engine.native, folder / part["name"], is_last=part is parts[-1])
        _mark_saved(engine, parts)
        engine.is_half_loaded = False
    engine.store.flush(*engine.clock)


def _mark_saved(engine: KeyValueEngine, parts: Sequence[Mapping[str, Any]]) -> None:
    engine.last_saved = None  # if this is interrupted, the next save is a full one
    for table in range(len(engine.tables)):
        engine.native("mark_saved", table)
    engine.last_saved = parts[-1]["name"]


def _listed_parts(folder: Path) -> list[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError, StoreError):
        return list(files.read_record(folder / _MANIFEST, VERSION)["parts"])
    return []


def _refuse_foreign_manifest(folder: Path) -> None:
    """A damaged manifest, which a save may replace, has parts beside it."""
    names = [path.name for path in folder.iterdir()]
    if _MANIFEST in names and not any(map(_PART.fullmatch, names)):
        raise StoreError(
            f"{folder / _MANIFEST} is not a checkpoint's, and a save would replace it; move it, "
            "or use another folder"
        )


def _remove_parts_except(folder: Path, parts: Sequence[Mapping[str, Any]]) -> None:
    kept = {part["name"] for part in parts}
    for path in folder.iterdir():
        if _PART.fullmatch(path.name) and path.name not in kept:
            path.unlink()


def _has_size(folder: Path, part: Mapping[str, Any]) -> bool:
    path = folder / part["name"]
    return bool(path.is_file() and path.stat().st_size == part["bytes"])


def _chunks(
    store: NativeStore, incremental: bool
) -> Iterator[tuple[int, int, int, Sequence[memoryview]]]:
    """The kind, table, count and contents of each."""

    def split(kind: int, table: int, data: memoryview, size: int) -> Iterator[Any]:
        for start in range(0, len(data), _BLOCK_BYTES):
            block = data[start : start + _BLOCK_BYTES]
            yield kind, table, len(block) // size, [block]

    for table in range(len(store.columns)):
        if incremental and (deleted := store.deletions(table)):
            yield from split(_DELETIONS, table, deleted, 8)
        for ids, rows in store.pages(table, changed_only=incremental):
            yield _ROWS, table, len(ids) // 8, [ids, rows]
        yield from split(_SIGHTINGS, table, store.sightings(table), 16)


def _write_part(store: NativeStore, path: Path, incremental: bool) -> tuple[dict[str, Any], Saved]:
    checksum, counts = hashlib.sha256(), [0, 0, 0]
    with path.open("xb") as file:
        for kind, table, count, contents in _chunks(store, incremental):
            counts[kind] += count
            for data in (memoryview(_CHUNK.pack(kind, table, count)), *contents):
                checksum.update(data)
                file.write(data)
        file.flush()
        os.fsync(file.fileno())
        size = file.tell()
    files.sync_folder(path.parent)
    part = {"name": path.name, "bytes": size, "sha256": checksum.hexdigest()}
    return part, Saved(incremental, counts[_ROWS], counts[_DELETIONS], size)


def _verify(folder: Path, part: Mapping[str, Any]) -> None:
    path, checksum = folder / part["name"], hashlib.sha256()
    if not _PART.fullmatch(part["name"]) or not path.is_file():
        problem = "is missing"
    elif not _has_size(folder, part):
        problem = f"is truncated or corrupt: it has {path.stat().st_size} bytes of {part['bytes']}"
    else:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                checksum.update(block)
        if checksum.hexdigest() == part["sha256"]:
            return
        problem = "is corrupt: its checksum is wrong"
    raise StoreError(
        f"{path} {problem}; nothing was loaded, so restore it or use another checkpoint"
    )


def _read_part(store: NativeStore, path: Path, is_last: bool) -> None:
    def read(size: int) -> bytearray:
        if not 0 < size <= length - file.tell() or file.readinto(data := bytearray(size)) != size:
            raise StoreError(f"{path} is malformed, or changed while it was read; load it again")
        return data

    with path.open("rb") as file:
        length = os.fstat(file.fileno()).st_size
        while file.tell() < length:
            kind, table, count = _CHUNK.unpack(read(_CHUNK.size))
            if kind == _ROWS:
                ids = read(count * 8)
                store.restore_rows(table, ids, read(count * store.saved_row_bytes(table)))
            elif kind == _DELETIONS:
                store.restore_deletions(table, read(count * 8))
            elif (entries := read(count * 16)) and is_last:  # each part has all the candidates
                store.restore_sightings(table, entries)
