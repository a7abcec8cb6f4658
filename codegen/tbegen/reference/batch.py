"""Check a batch, and work out which table rows go to which rows of the output."""

from collections.abc import Sequence

import attrs
import torch

from tbegen.engine import Batch, Storage
from tbegen.spec import Signature, Table


@attrs.frozen(eq=False)
class Feature:
    """One feature's ids, less padding and skipped ones. The tensors have an entry for each."""

    table: int
    ids: torch.Tensor
    positions: torch.Tensor
    """Where each id stands in `indices`."""
    cells: torch.Tensor
    """`[ids, dim]`: the elements of the flattened output that each id adds to."""
    sample_weights: torch.Tensor
    divisors: torch.Tensor
    """The number of ids that count in each one's mean, or 1."""


@attrs.frozen(eq=False)
class Layout:
    features: Sequence[Feature]
    output_shape: tuple[int, ...]
    skipped: int

    def flat_gradient(self, grad: torch.Tensor) -> torch.Tensor:
        if tuple(grad.shape) != self.output_shape or not grad.is_floating_point():
            raise ValueError(
                f"grad is {_describe(grad)}; use floats of the output's shape, "
                f"{list(self.output_shape)}"
            )
        return as_float64(grad).flatten()


def as_float64(tensor: torch.Tensor) -> torch.Tensor:
    # On the CPU, where sums have a fixed order and float64 always exists.
    return tensor.detach().cpu().double()


def lay_out(batch: Batch, signature: Signature, storage: Storage) -> Layout:
    indices = _integers("indices", batch.indices)
    offsets = _integers("offsets", batch.offsets)
    sample_weights = _sample_weights(batch, signature.pooling)
    dims = [-t if t < 0 else storage.tables[t].dim for t in storage.feature_table_map]
    sizes = _batch_sizes(batch, len(dims), signature.pooling)
    _check_offsets(offsets, len(indices))

    if signature.pooling == "none":
        if len(set(dims)) > 1:
            raise ValueError(f"pooling 'none' needs one dim, not {sorted(set(dims))}; pool them")
        shape: tuple[int, ...] = (len(indices), dims[0])
        starts = torch.arange(len(indices)) * dims[0]
    else:
        shape, starts = _pooled_starts(sizes, dims, variable=bool(batch.batch_sizes))

    bag_at = torch.repeat_interleave(offsets.diff())
    features, skipped, first_bag = [], 0, 0
    for table_index, ranks in zip(storage.feature_table_map, sizes, strict=True):
        positions = torch.arange(int(offsets[first_bag]), int(offsets[first_bag + sum(ranks)]))
        first_bag += sum(ranks)
        if table_index < 0:
            continue
        table = storage.tables[table_index]
        lowest = -1 if storage.encoding and storage.encoding.allow_pruned_ids else 0
        bad = (indices[positions] < lowest) | (indices[positions] >= table.rows)
        if signature.on_bad_index == "error" and bad.any():
            raise _bad_id(indices, int(positions[bad][0]), table)
        skipped += int(bad.sum())
        positions = positions[~bad]
        if table.padding_idx is not None:
            positions = positions[indices[positions] != table.padding_idx]
        bags = bag_at[positions]
        divisors = torch.bincount(bags)[bags] if signature.pooling == "mean" else bags.new_ones(1)
        first_cells = starts[positions if signature.pooling == "none" else bags]
        features.append(
            Feature(
                table=table_index,
                ids=indices[positions],
                positions=positions,
                cells=first_cells[:, None] + torch.arange(table.dim),
                sample_weights=sample_weights[positions],
                divisors=divisors.double().expand(len(positions)),
            )
        )
    return Layout(features, shape, skipped)


def _pooled_starts(
    sizes: list[list[int]], dims: list[int], variable: bool
) -> tuple[tuple[int, ...], torch.Tensor]:
    """The output's shape, and where each bag starts in the flattened output."""
    if not variable:
        shape = (sizes[0][0], sum(dims))
        columns = torch.tensor([0, *dims[:-1]]).cumsum(0)
        return shape, (columns[:, None] + torch.arange(shape[0]) * shape[1]).flatten()
    # Bags arrive ordered by feature, then rank, and leave ordered by rank, then feature.
    blocks, length = {}, 0
    for rank in range(len(sizes[0])):
        for feature, dim in enumerate(dims):
            blocks[feature, rank] = length + torch.arange(sizes[feature][rank]) * dim
            length += sizes[feature][rank] * dim
    return (length,), torch.cat([blocks[key] for key in sorted(blocks)])


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


def _integers(name: str, value: object) -> torch.Tensor:
    if not (
        isinstance(value, torch.Tensor)
        and value.dim() == 1
        and value.dtype in (torch.int32, torch.int64)
    ):
        raise ValueError(f"{name} is {_describe(value)}; use a 1-d tensor of int32 or int64")
    return value.cpu().long()


def _sample_weights(batch: Batch, pooling: str) -> torch.Tensor:
    weights, count = batch.per_sample_weights, len(batch.indices)
    if weights is None:
        return torch.ones(count, dtype=torch.float64)
    if pooling == "none":
        raise ValueError(
            "per_sample_weights is given, but pooling is 'none'; multiply the output instead"
        )
    if pooling == "max":
        raise ValueError("per_sample_weights is given, but pooling is 'max'; leave them out")
    if not (
        isinstance(weights, torch.Tensor)
        and weights.is_floating_point()
        and weights.shape == (count,)
    ):
        raise ValueError(
            f"per_sample_weights is {_describe(weights)}; use floats of shape [{count}], "
            "one for each of indices"
        )
    return as_float64(weights)


def _batch_sizes(batch: Batch, features: int, pooling: str) -> list[list[int]]:
    """The number of bags for each feature and rank."""
    bags, sizes = len(batch.offsets) - 1, list(batch.batch_sizes)
    if not sizes:
        if bags < 0 or bags % features:
            raise ValueError(
                f"offsets has {bags + 1} entries; with {features} features and a batch of B it "
                f"needs {features} * B + 1"
            )
        return [[bags // features]] * features
    if pooling == "none":
        raise ValueError(
            "batch_size_per_feature_per_rank is given, but pooling is 'none'; leave it out"
        )
    if len(sizes) % features or min(sizes) < 0:
        raise ValueError(
            f"batch_size_per_feature_per_rank holds {sizes}; give each of the {features} features "
            "one size for each rank, none of them negative"
        )
    if sum(sizes) != bags:
        raise ValueError(
            f"offsets has {bags + 1} entries; batch_size_per_feature_per_rank adds up to "
            f"{sum(sizes)} bags, so it needs {sum(sizes) + 1}"
        )
    ranks = len(sizes) // features
    return [sizes[start : start + ranks] for start in range(0, len(sizes), ranks)]


def _check_offsets(offsets: torch.Tensor, count: int) -> None:
    if offsets[0] != 0:
        raise ValueError(f"offsets starts at {int(offsets[0])}; it must start at 0")
    falls = (offsets[1:] < offsets[:-1]).nonzero()
    if len(falls):
        at = int(falls[0]) + 1
        raise ValueError(
            f"offsets falls from {int(offsets[at - 1])} to {int(offsets[at])} at position {at}; "
            "it must never decrease"
        )
    if offsets[-1] != count:
        raise ValueError(
            f"offsets ends at {int(offsets[-1])}; it must end at len(indices), which is {count}"
        )


def _bad_id(indices: torch.Tensor, position: int, table: Table) -> IndexError:
    return IndexError(
        f"id {int(indices[position])} at position {position} of indices is out of range for table "
        f"{table.name!r}, which has {table.rows} rows; correct the id, or pass "
        'on_bad_index="skip" to leave such ids out'
    )
