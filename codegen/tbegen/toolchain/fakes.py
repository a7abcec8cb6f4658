"""Shape functions for a library's public ops, which torch.compile and torch.export need."""

from collections.abc import Sequence

import torch

from tbegen.compiler import Manifest
from tbegen.spec.validation import DTYPES


def output_shape(
    pooling: str, dims: Sequence[int], ids: int, offsets: int, batch_sizes: Sequence[int]
) -> tuple[int, ...]:
    """`dims` has each feature's width; `ids` and `offsets` are lengths."""
    if pooling == "none":
        return (ids, dims[0])
    if not batch_sizes:
        return ((offsets - 1) // len(dims), sum(dims))
    ranks = len(batch_sizes) // len(dims)
    return (sum(size * dims[i // ranks] for i, size in enumerate(batch_sizes)),)


def register(namespace: str, manifest: Manifest) -> None:
    def forward(
        weights: Sequence[torch.Tensor],
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: torch.Tensor | None = None,
        *,
        feature_table_map: Sequence[int] = (),
        padding_idx: Sequence[int] = (),
        batch_sizes: Sequence[int] = (),
    ) -> torch.Tensor:
        dims = [weights[table].shape[1] for table in feature_table_map or range(len(weights))]
        pooling, dtype = manifest.signature["pooling"], manifest.signature["output_dtype"]
        shape = output_shape(pooling, dims, indices.shape[0], offsets.shape[0], batch_sizes)
        return weights[0].new_empty(shape, dtype=DTYPES[dtype])

    torch.library.register_fake(f"{namespace}::forward", forward)
    torch.library.register_fake(f"{namespace}::update", lambda *args, **kwargs: None)
