"""The inference class's `state_dict`, which holds the layout and remappings but no table."""

from collections.abc import Mapping
from typing import Any

import torch

from tbegen.compat.fbgemm.inference_tables import InferenceTables
from tbegen.errors import SpecError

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


class SavedInferenceTables(InferenceTables):
    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, (shape, dtype) in _PLACEHOLDERS.items():
            destination[prefix + key] = self._storage.new_empty(shape, dtype=dtype)
        for key in () if any(self._id_counts) else _REMAPPING_KEYS:
            destination[prefix + key] = self._numbers([])

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        ignored = tuple(prefix + key for key in _IGNORED_KEYS)
        kept = {key: value for key, value in state_dict.items() if not key.startswith(ignored)}
        for key in () if any(self._id_counts) else _REMAPPING_KEYS:
            if prefix + key in kept and not kept[prefix + key].numel():
                kept[prefix + key] = getattr(self, key)
        for key in _LAYOUT_KEYS + _REMAPPING_KEYS:
            ours, theirs = getattr(self, key), kept.get(prefix + key)
            if theirs is not None and not ours.is_meta and theirs.tolist() != ours.tolist():
                error_msgs.append(
                    f"{prefix}{key} is {theirs.tolist()}, and this module's is {ours.tolist()}; "
                    "build it with the same tables, and with remappings of the same lengths"
                )
                return
        before = self.index_remappings_array.clone()
        super()._load_from_state_dict(
            kept, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        try:
            self._bind()
        except SpecError as error:
            error_msgs.append(f"{prefix}{error}")
            self.index_remappings_array = before
            self._bind()
