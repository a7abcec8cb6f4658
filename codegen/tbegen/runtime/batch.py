"""Checks the form of a batch. The kernels check its ids and offsets."""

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
