"""A quantised lookup under autograd, torch.compile and torch.export."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tbegen import compiler
from tbegen.errors import SpecError
from tbegen.nn.engines import target_for
from tbegen.spec import Signature
from tbegen.spec.engine import Batch, Engine, Storage
from tbegen.spec.validation import DTYPES, dtype_name
from tbegen.toolchain import Library, library_for
from tbegen.toolchain.fakes import output_shape

LAYOUT_VERSION = 1


class WeightedLookup(torch.autograd.Function):
    """The tables are fixed, but per-sample weights may still be learned."""

    @staticmethod
    def forward(ctx: Any, per_sample_weights: Tensor, engine: Engine, batch: Batch) -> Tensor:
        ctx.engine, ctx.batch_sizes = engine, batch.batch_sizes
        ctx.save_for_backward(batch.indices, batch.offsets, per_sample_weights)
        return engine.lookup(batch)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        indices, offsets, per_sample_weights = ctx.saved_tensors
        batch = Batch(indices, offsets, per_sample_weights, ctx.batch_sizes)
        return ctx.engine.sample_weight_gradient(batch, grad), None, None


def layout_of(signature: Signature, storage: Storage, backend: str) -> str:
    """All that a lookup needs beside its tensors. Exported programs store this text."""
    layout = {
        "version": LAYOUT_VERSION,
        "pooling": signature.pooling,
        "output_dtype": dtype_name(signature.output_dtype),
        "on_bad_index": signature.on_bad_index,
        "emulated": backend == "cuda-emulator",
        "keywords": {
            "feature_table_map": list(storage.feature_table_map),
            "padding_idx": [-1 if t.padding_idx is None else t.padding_idx for t in storage.tables],
            "formats": list(storage.formats),
            "dims": [table.dim for table in storage.tables],
            "allow_pruned_ids": storage.allow_pruned_ids,
        },
    }
    return json.dumps(layout)


@functools.lru_cache(maxsize=256)
def _parsed(layout: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(layout)
    if fields["version"] > LAYOUT_VERSION:
        raise SpecError("this program was exported by a newer tbegen; upgrade to run it")
    return fields


@functools.lru_cache(maxsize=256)
def _library(layout: str, device: torch.device) -> Library:
    fields = _parsed(layout)
    formats, dims = fields["keywords"]["formats"], fields["keywords"]["dims"]
    signature = Signature(
        None,
        fields["pooling"],
        dims=dims,
        formats=tuple(zip(formats, dims, strict=True)),
        output_dtype=DTYPES[fields["output_dtype"]],
        on_bad_index=fields["on_bad_index"],
        targets=[target_for("cuda-emulator" if fields["emulated"] else "auto", device)],
    )
    return library_for(compiler.plan(signature))


@torch.library.custom_op("tbegen::quantized_lookup", mutates_args=())
def lookup(
    rows: Sequence[Tensor],
    remappings: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: Sequence[int],
    layout: str,
) -> Tensor:
    """Refers to no module, so a saved program runs wherever tbegen is imported."""
    output: Tensor = _library(layout, rows[0].device).ops.forward(
        rows,
        indices,
        offsets,
        per_sample_weights,
        batch_sizes=batch_sizes,
        index_remapping=remappings,
        **_parsed(layout)["keywords"],
    )
    return output


@lookup.register_fake
def _fake_lookup(
    rows: Sequence[Tensor],
    remappings: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: Sequence[int],
    layout: str,
) -> Tensor:
    fields = _parsed(layout)
    keywords = fields["keywords"]
    dims = [keywords["dims"][table] for table in keywords["feature_table_map"]]
    shape = output_shape(fields["pooling"], dims, indices.shape[0], offsets.shape[0], batch_sizes)
    return indices.new_empty(shape, dtype=DTYPES[fields["output_dtype"]])
