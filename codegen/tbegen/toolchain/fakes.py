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


def _require_one_device(*args: object, **kwargs: object) -> None:
    """One meta tensor among real ones brings a call here, where nothing would be computed."""
    lists = [arg if isinstance(arg, list | tuple) else [arg] for arg in (*args, *kwargs.values())]
    devices = {str(x.device) for each in lists for x in each if isinstance(x, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(f"the tensors are on {sorted(devices)}; move them to one device")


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
        dims: Sequence[int] = (),
        **_: object,
    ) -> torch.Tensor:
        _require_one_device(weights, indices, offsets, per_sample_weights)
        dims = dims or [weight.shape[1] for weight in weights]
        dims = [dims[table] for table in feature_table_map or range(len(weights))]
        pooling, dtype = manifest.signature["pooling"], manifest.signature["output_dtype"]
        shape = output_shape(pooling, dims, indices.shape[0], offsets.shape[0], batch_sizes)
        return weights[0].new_empty(shape, dtype=DTYPES[dtype])

    torch.library.register_fake(f"{namespace}::forward", forward)
    torch.library.register_fake(f"{namespace}::update", _require_one_device)
