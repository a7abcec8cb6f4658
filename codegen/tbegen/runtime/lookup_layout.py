"""The text that tells a traced op all that a lookup needs beside its tensors.

Exported programs store it, so every later release must read each version.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tbegen import compiler
from tbegen.engine import Storage
from tbegen.errors import SpecError
from tbegen.runtime.group import target_for
from tbegen.runtime.native import padding_rows
from tbegen.spec import Signature
from tbegen.spec.validation import DTYPES, dtype_name
from tbegen.toolchain import Library, library_for
from tbegen.toolchain.fakes import output_shape

VERSION = 1


def encode(signature: Signature, backend: str, **fields: object) -> str:
    layout = {
        "version": VERSION,
        "pooling": signature.pooling,
        "output_dtype": dtype_name(signature.output_dtype),
        "on_bad_index": signature.on_bad_index,
        "emulated": backend == "cuda-emulator",
    }
    return json.dumps(layout | fields)


@functools.lru_cache(maxsize=256)
def decode(layout: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(layout)
    if fields["version"] > VERSION:
        raise SpecError("this program was exported by a newer tbegen; upgrade to run it")
    return fields


def table_keywords(storage: Storage) -> dict[str, list[int]]:
    """As a library's `forward` takes them."""
    return {
        "feature_table_map": list(storage.feature_table_map),
        "padding_idx": padding_rows(storage.tables),
    }


@functools.lru_cache(maxsize=256)
def library(
    layout: str,
    device: torch.device,
    dims: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    formats: tuple[str, ...] = (),
) -> Library:
    """`dims`, and `formats` if the tables are quantised, have an entry for each table."""
    fields = decode(layout)
    signature = Signature(
        None,
        fields["pooling"],
        dims=dims,
        dtype=dtype,
        formats=tuple(zip(formats, dims, strict=bool(formats))),
        output_dtype=DTYPES[fields["output_dtype"]],
        on_bad_index=fields["on_bad_index"],
        targets=[target_for("cuda-emulator" if fields["emulated"] else "auto", device)],
    )
    return library_for(compiler.plan(signature))


def fake_output(
    layout: str, feature_dims: Sequence[int], indices: Tensor, offsets: Tensor, sizes: Sequence[int]
) -> Tensor:
    fields = decode(layout)
    shape = output_shape(fields["pooling"], feature_dims, indices.shape[0], offsets.shape[0], sizes)
    return indices.new_empty(shape, dtype=DTYPES[fields["output_dtype"]])
