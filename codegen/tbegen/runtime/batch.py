"""The layout of a batch, and its checks.

Kernels make the same checks in csrc/torch/lookup.cpp. These are for code that reads a batch first.
"""

import itertools
import operator
from collections.abc import Sequence

import torch

from tbegen.engine import Batch


def make_batch(
    indices: torch.Tensor,
    offsets: torch.Tensor,
    per_sample_weights: torch.Tensor | None,
    sizes: Sequence[Sequence[int]] | None,
    features: int,
    device: torch.device,
) -> Batch:
    _require_tensor("indices", indices, device)
    _require_tensor("offsets", offsets, device)
    if per_sample_weights is not None:
        _require_tensor("per_sample_weights", per_sample_weights, device)
        if per_sample_weights.is_floating_point():
            per_sample_weights = per_sample_weights.float()
    flat = () if sizes is None else _flat_sizes(sizes, features)
    return Batch(indices, offsets, per_sample_weights, flat)


def require_ids(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a 1-d tensor")
    if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {list(tensor.shape)}; pass a 1-d tensor of int32 "
            "or int64"
        )


def check_layout(batch: Batch, features: int, pooling: str) -> None:
    """All that dtypes and shapes show. It reads no value, so it never waits for a device."""
    indices, offsets, weights, sizes = batch
    require_ids("indices", indices)
    require_ids("offsets", offsets)
    if weights is not None and pooling not in ("sum", "mean"):
        raise ValueError(f"per_sample_weights is given, but pooling is {pooling!r}; leave them out")
    if weights is not None and (weights.dtype != torch.float32 or weights.shape != indices.shape):
        raise ValueError(
            f"per_sample_weights is {weights.dtype} of shape {list(weights.shape)}; pass floats "
            f"of shape [{indices.shape[0]}], one for each id"
        )
    bags = offsets.shape[0] - 1
    if not sizes and (bags < 0 or bags % features):
        raise ValueError(
            f"offsets has {bags + 1} entries; with {features} features it needs {features} * "
            "batch size + 1, the last being the number of ids"
        )
    if sizes and pooling == "none":
        raise ValueError("batch_size_per_feature_per_rank needs pooling; with 'none', leave it out")
    if sizes and (min(sizes) < 0 or sum(sizes) != bags):
        raise ValueError(
            f"offsets has {bags + 1} entries, so batch_size_per_feature_per_rank must hold sizes "
            f"of 0 or more that add up to {bags}"
        )


def first_bags(batch: Batch, features: int) -> list[int]:
    """Of each feature, and then the number of bags."""
    if sizes := batch.batch_sizes:
        return [0, *itertools.accumulate(sizes)][:: len(sizes) // features]
    size = (batch.offsets.shape[0] - 1) // features
    return [feature * size for feature in range(features + 1)]


def features_of(batch: Batch, features: int) -> torch.Tensor:
    """The feature that each position of `indices` belongs to, given ascending offsets."""
    indices, offsets, _, sizes = batch
    if sizes:
        firsts = torch.tensor(first_bags(batch, features)[:-1], device="cpu")
        firsts = firsts.to(offsets.device, non_blocking=True)
    else:  # a list would fix the batch size in a compiled graph
        size = (offsets.shape[0] - 1) // features
        firsts = torch.arange(features, device=offsets.device) * size
    positions = torch.arange(indices.shape[0], device=indices.device)
    return torch.bucketize(positions, offsets[firsts[1:]], right=True)


def bag_lengths(batch: Batch) -> torch.Tensor:
    """Checks the values of the offsets too, for which the host waits."""
    offsets = batch.offsets.long()
    if (ends := [int(offsets[0]), int(offsets[-1])]) != [0, len(batch.indices)]:
        raise ValueError(
            f"offsets runs from {ends[0]} to {ends[1]}; it must run from 0 to the number of ids, "
            f"which is {len(batch.indices)}"
        )
    if len(falls := (offsets[1:] < offsets[:-1]).nonzero()):
        at = int(falls[0]) + 1
        raise ValueError(
            f"offsets falls from {int(offsets[at - 1])} to {int(offsets[at])} at position {at}; "
            "it must never decrease"
        )
    return offsets.diff()


def _flat_sizes(sizes: Sequence[Sequence[int]], features: int) -> list[int]:
    try:
        ranks = [len(row) for row in sizes]
        flat = [size for row in sizes for size in row]
        if not torch.compiler.is_compiling():  # where sizes may be symbols
            flat = list(map(operator.index, flat))
    except TypeError:
        ranks, flat = [], []
    if len(ranks) != features or min(ranks) != max(ranks) or not ranks[0]:
        raise ValueError(
            f"batch_size_per_feature_per_rank must hold a list for each of the {features} "
            "features, each with a whole number for every rank"
        )
    return flat


def _require_tensor(name: str, value: object, device: torch.device) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a 1-d tensor")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device} and the tables on {device}; move it there")
    if value.layout != torch.strided:
        raise ValueError(f"{name} has the layout {value.layout}; pass a dense tensor")
