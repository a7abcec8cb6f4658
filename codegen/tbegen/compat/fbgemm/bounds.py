"""FBGEMM's bounds-check modes, as tensor operations that never wait for the device."""

import itertools
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tbegen.compat.fbgemm.enums import BoundsCheckMode, member_of

PRUNED = -1
"""The id of a row that does not exist. Every mode lets it through."""

_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"
_REMEDY = "correct the input, or use a module with bounds_check_mode=WARNING"

_log = logging.getLogger("tbegen.compat.fbgemm")

BatchSizes = Sequence[Sequence[int]] | None


class Checked(NamedTuple):
    """A batch whose offsets are well formed, and whose ids are in range or `PRUNED`."""

    indices: Tensor
    offsets: Tensor
    lengths: Tensor
    """Each bag's length for FBGEMM's mean. This is `offsets.diff()`, unless the caller's first
    offset was above 0: the ids before it are pruned, and join the first bag without counting."""


def chosen_mode(mode: object) -> BoundsCheckMode:
    """FATAL, WARNING, IGNORE or NONE. As in FBGEMM, the environment overrides the argument."""
    text = os.environ.get(_VARIABLE)
    if text is None:
        chosen = member_of(BoundsCheckMode, mode, "bounds_check_mode")
    else:
        chosen = member_of(BoundsCheckMode, int(text) if text.isdigit() else text, _VARIABLE)
    return BoundsCheckMode[chosen.name.removeprefix("V2_")]


def new_warning(device: torch.device) -> Tensor:
    """A `bounds_check_warning`, which lookups can write whatever mode the module was made in."""
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int64, device=device)


def check(
    mode: BoundsCheckMode,
    indices: Tensor,
    offsets: Tensor,
    rows: Tensor,
    batch_sizes: BatchSizes,
    warning: Tensor,
) -> Checked:
    """Repaired copies of a batch. `rows` holds the number of rows for each feature.

    WARNING writes the number of faults to `warning`. FATAL and NONE raise RuntimeError, which on
    a GPU is a device assertion. A wrong dtype or number of offsets is a ValueError in every mode.
    """
    for name, tensor in (("indices", indices), ("offsets", offsets)):
        if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"{name} is a {tensor.dtype} tensor of shape {list(tensor.shape)}; use a 1-d "
                "tensor of int32 or int64"
            )
    count = indices.shape[0]
    if not offsets.shape[0]:
        raise ValueError("offsets is empty; even a batch of 0 needs its one entry, [0]")
    closed = torch.cat([offsets[:-1], offsets.new_full((1,), count)])
    ordered = closed.clamp(0, count).cummax(0).values
    starts, ends = torch.cat([closed[:1], ordered[1:]])[:-1], closed[1:]
    bad_bags = (starts < 0) | (starts > ends) | (ends > count)
    bad_offsets = bad_bags.sum() + (offsets[-1] != count)

    positions = torch.arange(count, device=indices.device)
    features = features_of(indices, ordered, rows.shape[0], batch_sizes)
    kept = indices.masked_fill(positions < ordered[0], PRUNED)
    limits = rows[features]
    bad_ids = (kept < PRUNED) | (kept >= limits)
    faults = bad_offsets + bad_ids.sum()

    if mode == BoundsCheckMode.WARNING:
        warning.copy_(faults)
    if mode != BoundsCheckMode.IGNORE:
        if not indices.is_cpu or torch.compiler.is_compiling():
            if mode != BoundsCheckMode.WARNING:
                torch._assert_async(faults == 0, f"an id or an offset is out of range; {_REMEDY}")
        elif faults:
            fault = _describe(indices, offsets, bad_bags, bad_ids, features, rows)
            if mode != BoundsCheckMode.WARNING:
                raise RuntimeError(f"{fault}; {_REMEDY}")
            _log.warning("%s; repaired it (faults in this batch: %d)", fault, int(faults))
    from_zero = torch.cat([ordered.new_zeros(1), ordered[1:]])
    repaired = kept.masked_fill(bad_ids, 0).masked_fill(limits == 0, PRUNED)
    return Checked(repaired, from_zero, ordered.diff())


def features_of(indices: Tensor, offsets: Tensor, features: int, batch_sizes: BatchSizes) -> Tensor:
    """The feature that each position of `indices` belongs to, given ascending offsets."""
    positions = torch.arange(indices.shape[0], device=indices.device)
    starts = offsets[_first_bags(offsets, features, batch_sizes)[1:]]
    return torch.bucketize(positions, starts, right=True)


def _first_bags(offsets: Tensor, features: int, batch_sizes: BatchSizes) -> Tensor:
    bags = offsets.shape[0] - 1
    if batch_sizes is None:
        if bags % features:
            raise ValueError(
                f"offsets has {bags + 1} entries; with {features} features and a batch of B it "
                f"needs {features} * B + 1"
            )
        return torch.arange(features, device=offsets.device) * (bags // features)
    totals = [sum(sizes) for sizes in batch_sizes]
    if len(totals) != features or sum(totals) != bags or min(totals) < 0:
        raise ValueError(
            f"batch_size_per_feature_per_rank is {batch_sizes!r:.200}; it needs a list for each "
            f"of the {features} features, and sizes that add up to the {bags} bags of offsets"
        )
    first_bags = torch.tensor([0, *itertools.accumulate(totals[:-1])], device="cpu")
    return first_bags.to(offsets.device, non_blocking=True)


def _describe(
    indices: Tensor,
    offsets: Tensor,
    bad_bags: Tensor,
    bad_ids: Tensor,
    features: Tensor,
    rows: Tensor,
) -> str:
    if offsets[-1] != len(indices):
        return f"offsets ends at {int(offsets[-1])}, but there are {len(indices)} ids"
    if bad_bags.any():
        bag = int(bad_bags.nonzero()[0])
        start, end = offsets[bag : bag + 2].tolist()
        return f"offsets has bag {bag} run from {start} to {end}, among {len(indices)} ids"
    position = int(bad_ids.nonzero()[0])
    feature = int(features[position])
    return (
        f"id {int(indices[position])} at position {position} of indices is out of range for "
        f"feature {feature}, whose table has {int(rows[feature])} rows"
    )
