"""What the sharded collections work out from a rank's features before they are sent."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt


def as_jagged(features: Any) -> KeyedJaggedTensor:
    return features if isinstance(features, KeyedJaggedTensor) else maybe_td_to_kjt(features)


def key_positions(
    features: KeyedJaggedTensor, needed: Iterable[str], earlier: Mapping[str, int] | None
) -> dict[str, int]:
    """Where each needed key stands. TorchRec works that out once, from the first batch."""
    found = {key: position for position, key in enumerate(features.keys())}
    for key in needed:
        if key not in found:
            raise ValueError(
                f"the features lack the key {key!r}; add it, with empty bags if need be"
            )
        if earlier is not None and earlier[key] != found[key]:
            raise ValueError(
                f"feature {key!r} is key {found[key]} of this batch and was key {earlier[key]} of "
                "the first, so TorchRec would look it up in another's table; keep the keys in one "
                "order"
            )
    return found


def check_ids(features: KeyedJaggedTensor, tables: Mapping[str, BaseEmbeddingConfig]) -> None:
    values, lengths, counts = features.values(), features.lengths(), features.length_per_key()
    if values.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"the features' values are {values.dtype}; use int32 or int64 ids")
    if sum(counts) > len(values) or (lengths < 0).any():
        raise ValueError(
            f"the features' lengths are negative, or add up to more than their {len(values)} "
            "values; correct them"
        )
    if (weights := features.weights_or_none()) is not None and len(weights) < sum(counts):
        raise ValueError(
            f"the features have {len(weights)} weights and {sum(counts)} ids; give each id a weight"
        )
    pairs = zip(features.keys(), values[: sum(counts)].split(counts), strict=True)
    used = [(key, ids) for key, ids in pairs if key in tables and len(ids)]
    if not used:
        return
    extremes = torch.stack([end for _, ids in used for end in ids.aminmax()]).view(-1, 2).tolist()
    for (key, ids), (least, greatest) in zip(used, extremes, strict=True):
        rows = tables[key].num_embeddings
        if least < 0 or greatest >= rows:
            position = int(((ids < 0) | (ids.long() >= rows)).nonzero()[0])
            raise IndexError(
                f"id {int(ids[position])} at position {position} of feature {key!r} is out of "
                f"range for table {tables[key].name!r}, which has {rows} rows; correct the id"
            )


def with_narrow_ids(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Checked ids of tables below 2**31 rows fit int32, which halves what is copied and sent."""
    narrow = copy.copy(features)  # keeps the lengths and offsets that it has worked out
    narrow._values, narrow._jt_dict = features.values().int(), None
    return narrow


def mean_divisor(
    features: KeyedJaggedTensor,
    outputs: Sequence[str],
    dims: Sequence[int],
    summed: Mapping[str, str],
) -> torch.Tensor:
    """For each element of the output, its bag's size if it is in `summed`, and otherwise 1.

    `summed` gives the feature of each output whose mean comes back from the shards as a sum.
    """
    parts = features.lengths().split(features.stride_per_key())
    lengths = dict(zip(features.keys(), parts, strict=True))
    if features.variable_stride_per_key():
        inverse = zip(*features.inverse_indices(), strict=True)
        lengths = {key: lengths[key][bags] for key, bags in inverse if key in lengths}
    ones = torch.ones_like(next(iter(lengths.values())))
    sizes = [lengths[summed[name]] if name in summed else ones for name in outputs]
    pairs = zip(sizes, dims, strict=True)
    return torch.cat([size.clamp(min=1).float()[:, None].expand(-1, dim) for size, dim in pairs], 1)
