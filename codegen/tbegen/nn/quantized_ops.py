"""A quantised lookup under autograd, torch.compile and torch.export."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tbegen.engine import Batch, Encoding
from tbegen.runtime import TableGroup, lookup_layout
from tbegen.runtime.autograd import save_batch, saved_batch
from tbegen.runtime.native import call


class WeightedLookup(torch.autograd.Function):
    """The tables are fixed, but per-sample weights may still be learned."""

    @staticmethod
    def forward(ctx: Any, per_sample_weights: Tensor, group: TableGroup, batch: Batch) -> Tensor:
        ctx.group = group
        save_batch(ctx, batch)
        return group.lookup(batch)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.group.sample_weight_gradient(saved_batch(ctx), grad), None, None


def layout_of(group: TableGroup, encoding: Encoding) -> str:
    keywords = {
        **lookup_layout.table_keywords(group.storage),
        "formats": list(encoding.formats),
        "dims": [table.dim for table in group.storage.tables],
        "allow_pruned_ids": encoding.allow_pruned_ids,
    }
    return lookup_layout.encode(group.signature, group.backend, keywords=keywords)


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
