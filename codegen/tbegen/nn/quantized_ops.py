"""A quantised lookup under autograd, torch.compile and torch.export."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tbegen.engine import Batch, Engine, Storage
from tbegen.runtime import lookup_layout
from tbegen.runtime.native import call
from tbegen.spec import Signature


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
    keywords = {
        **lookup_layout.table_keywords(storage),
        "formats": list(storage.encoding.formats),
        "dims": [table.dim for table in storage.tables],
        "allow_pruned_ids": storage.encoding.allow_pruned_ids,
    }
    return lookup_layout.encode(signature, backend, keywords=keywords)


@torch.library.custom_op("tbegen::quantized_lookup", mutates_args=())
def lookup(
    rows: Sequence[Tensor],
    remappings: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: Sequence[int] | None,  # AOTInductor passes an empty list as None
    layout: str,
) -> Tensor:
    """Refers to no module, so a saved program runs wherever tbegen is imported."""
    keywords = lookup_layout.decode(layout)["keywords"]
    dims, formats = tuple(keywords["dims"]), tuple(keywords["formats"])
    library = lookup_layout.library(layout, rows[0].device, dims, formats=formats)
    output: Tensor = call(
        library.ops.forward,
        rows,
        indices,
        offsets,
        per_sample_weights,
        batch_sizes=batch_sizes or (),
        index_remapping=remappings,
        **keywords,
    )
    return output


def _fake_output(indices: Tensor, offsets: Tensor, sizes: Sequence[int], layout: str) -> Tensor:
    keywords = lookup_layout.decode(layout)["keywords"]
    dims = [keywords["dims"][table] for table in keywords["feature_table_map"]]
    return lookup_layout.fake_output(layout, dims, indices, offsets, sizes)


lookup.register_fake(
    lambda _, __, ids, offsets, ___, sizes, layout: _fake_output(ids, offsets, sizes, layout)
)
