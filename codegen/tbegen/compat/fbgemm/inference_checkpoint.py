"""The inference class's `state_dict`, which holds the layout and remappings but no table."""

from collections.abc import Mapping
from typing import Any

import torch

from tbegen.nn.base import Load

_LAYOUT_KEYS = ("D_offsets", "rows_per_table", "weights_tys")
# FBGEMM leaves these empty unless it has a remapping.
_REMAPPING_KEYS = ("index_remappings_array_offsets", "original_rows_per_table")
# Saved empty, for FBGEMM to load.
_PLACEHOLDERS = {
    "index_remapping_hash_table_offsets": ([0], torch.int64),
    "index_remapping_hash_table": ([0], torch.int32),
    "table_wise_cache_miss": ([0], torch.int64),
    "lxu_cache_weights": ([0, 0], torch.uint8),
}
# In FBGEMM's state_dict, and of no use without its cache or hash table.
_IGNORED_KEYS = ("index_remapping_hash_table", "lxu_", "cache_", "table_wise_", "uvm_", "local_uvm")


def empty_entries(device: torch.device, is_remapped: bool) -> dict[str, torch.Tensor]:
    kinds = _PLACEHOLDERS | dict.fromkeys(
        () if is_remapped else _REMAPPING_KEYS, ([0], torch.int64)
    )
    return {
        k: torch.empty(shape, dtype=dtype, device=device) for k, (shape, dtype) in kinds.items()
    }


def read(
    load: Load, buffers: Mapping[str, torch.Tensor], is_remapped: bool
) -> dict[str, Any] | None:
    """The entries for torch to load. None if they do not fit, which `load` is told."""
    kept = {k: value for k, value in load.entries().items() if not k.startswith(_IGNORED_KEYS)}
    for key in () if is_remapped else _REMAPPING_KEYS:
        if key in kept and not kept[key].numel():
            kept[key] = buffers[key]
    for key in _LAYOUT_KEYS + _REMAPPING_KEYS:
        ours, theirs = buffers[key], kept.get(key)
        if theirs is not None and not ours.is_meta and theirs.tolist() != ours.tolist():
            load.errors.append(
                f"{load.prefix}{key} is {theirs.tolist()}, and this module's is {ours.tolist()}; "
                "build it with the same tables, and with remappings of the same lengths"
            )
            return None
    return {load.prefix + key: value for key, value in kept.items()}
