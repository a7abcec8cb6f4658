"""FBGEMM's bounds-check modes, as tensor operations that never wait for the device."""

import logging
import os
from typing import NamedTuple

import torch
from torch import Tensor

from tbegen.compat.fbgemm.enums import BoundsCheckMode, member_of
from tbegen.engine import Batch
from tbegen.runtime import torch_private
from tbegen.runtime.batch import check_layout, features_of

PRUNED = -1
"""The id of a row that does not exist. Every mode lets it through."""

_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"
_REMEDY = "correct the input, or use a module with bounds_check_mode=WARNING"

_log = logging.getLogger("tbegen.compat.fbgemm")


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


def check(mode: BoundsCheckMode, batch: Batch, rows: Tensor, warning: Tensor) -> Checked:
    """Repaired copies of a batch. `rows` holds the number of rows for each feature.

    WARNING writes the number of faults to `warning`. FATAL and NONE raise RuntimeError, which on
    a GPU is a device assertion. A wrong dtype or number of offsets is a ValueError in every mode.
    """
    check_layout(batch, rows.shape[0], "sum")
    indices, offsets, count = batch.indices, batch.offsets, batch.indices.shape[0]
    closed = torch.cat([offsets[:-1], offsets.new_full((1,), count)])
    ordered = closed.clamp(0, count).cummax(0).values
    starts, ends = torch.cat([closed[:1], ordered[1:]])[:-1], closed[1:]
    bad_bags = (starts < 0) | (starts > ends) | (ends > count)
    bad_offsets = bad_bags.sum() + (offsets[-1] != count)

    positions = torch.arange(count, device=indices.device)
    features = features_of(Batch(indices, ordered, None, batch.batch_sizes), rows.shape[0])
    kept = indices.masked_fill(positions < ordered[0], PRUNED)
    limits = rows[features]
    bad_ids = (kept < PRUNED) | (kept >= limits)
    faults = bad_offsets + bad_ids.sum()

    if mode == BoundsCheckMode.WARNING:
        warning.copy_(faults)
    if mode != BoundsCheckMode.IGNORE:
        if not indices.is_cpu or torch.compiler.is_compiling():
            if mode != BoundsCheckMode.WARNING:
                message = f"an id or an offset is out of range; {_REMEDY}"
                torch_private.assert_on_device(faults == 0, message)
        elif faults:
            fault = _describe(indices, offsets, bad_bags, bad_ids, features, rows)
            if mode != BoundsCheckMode.WARNING:
                raise RuntimeError(f"{fault}; {_REMEDY}")
            _log.warning("%s; repaired it (faults in this batch: %d)", fault, int(faults))
    from_zero = torch.cat([ordered.new_zeros(1), ordered[1:]])
    repaired = kept.masked_fill(bad_ids, 0).masked_fill(limits == 0, PRUNED)
    return Checked(repaired, from_zero, ordered.diff())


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
