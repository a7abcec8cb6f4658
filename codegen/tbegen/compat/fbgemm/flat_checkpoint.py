"""The fused class's `state_dict`, which passes to and from FBGEMM."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tbegen.compat.fbgemm import layout, saved_cache
from tbegen.compat.fbgemm.enums import OptimType
from tbegen.compat.fbgemm.flat import FlatTables
from tbegen.compat.fbgemm.layout import PLACES
from tbegen.runtime import torch_private

# Saved for FBGEMM to load, and not needed back.
_UNUSED = ("bounds_check_warning", "table_wise_cache_miss", "lxu_cache_weights")
_OPTIONAL = ("iter", "seed")
# What else FBGEMM saves for a GPU cache.
_CACHE_PREFIXES = ("lxu_", "cache_", "total_cache_", "uvm_cache_", "local_uvm_cache_")


class SavedFlatTables(FlatTables):
    def _saved_names(self) -> list[str]:
        """FBGEMM's keys, and the step and the seed wherever results depend on them."""
        narrow = any(store.state.dtype.itemsize == 2 for store in self._stores.values())
        noisy = narrow and self.stochastic_rounding and bool(self._core)
        counts = "prev_iter" in self._stores
        timeless = self.optimizer in (
            *(OptimType.NONE, OptimType.EXACT_SGD, OptimType.LARS_SGD),
            *(OptimType.EXACT_ADAGRAD, OptimType.EXACT_ROWWISE_ADAGRAD),
        )
        wanted = {
            "seed": noisy,
            "iter": noisy or counts or not timeless,
            "max_counter": counts and "row_counter" in self._stores,
        }
        return [name for name in self._published if wanted.get(name, True)]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        self.flush()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._saved_names():
            destination[prefix + name] = getattr(self, name).detach()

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
        self.flush()
        unclaimed: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unclaimed, error_msgs
        )
        saved = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        needed = [name for name in self._saved_names() if name not in _UNUSED + _OPTIONAL]
        missing = [prefix + name for name in needed if name not in saved]
        unexpected = [
            key
            for key in unclaimed
            if (name := key.removeprefix(prefix)) not in self._published
            and not name.startswith(_CACHE_PREFIXES)
        ]
        missing_keys += missing
        unexpected_keys += unexpected
        if (missing or unexpected) and torch_private.caller_is_strict():
            return
        try:
            tables = self._tables_in(saved)
            cached = saved_cache.cached_rows(saved, self._tables, self.feature_table_map)
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}; build the module as the saved one was built")
            return
        if self.current_device.type == "meta":
            if not local_metadata.get("assign_to_params_buffers", False):
                error_msgs.append(f"{prefix}weights is on the meta device; pass assign=True")
                return
            self._move(self.placeholder_autograd_tensor.device)
        self._restore(tables, saved)
        if "weights" in tables:
            views = self._views("weights")
            for table, ids, values in cached:
                views[table][ids.to(self.current_device)] = values.to(views[table])

    def _tables_in(self, saved: Mapping[str, Any]) -> dict[str, Sequence[Tensor]]:
        """The checkpoint's tables for each flat tensor that it holds in full."""
        for name, value in saved.items():
            if name in self._published and not isinstance(value, Tensor):
                raise ValueError(f"{name} is a {type(value).__name__}, not a tensor")
        for name, own in layout.descriptions(self._tables, self.feature_table_map).items():
            if name in saved and saved[name].tolist() != own.tolist():
                raise ValueError(
                    f"{name} is {saved[name].tolist()!r:.200} in the checkpoint and "
                    f"{own.tolist()!r:.200} in the module"
                )
        for name in (*_OPTIONAL, "max_counter"):
            if name in saved and saved[name].numel() != 1:
                raise ValueError(f"{name} has shape {list(saved[name].shape)}, not [1]")
        return {
            name: layout.saved_tables(saved, name, laid, self.feature_table_map)
            for name, laid in (self._layouts.items() if self._core else ())
            if all(f"{name}_{part}" in saved for part in (*PLACES, "offsets", "placements"))
        }

    def _restore(self, tables: Mapping[str, Sequence[Tensor]], saved: Mapping[str, Tensor]) -> None:
        for name, values in tables.items():
            for view, value in zip(self._views(name), values, strict=True):
                view.copy_(value.detach())
        for name in (*_OPTIONAL, "max_counter"):
            if name in saved:
                getattr(self, name).copy_(saved[name].reshape(1))
        if "iter" not in saved and "prev_iter" in tables and self.total_hash_size:
            self.iter.copy_(self._flat("prev_iter").max())  # FBGEMM's counter modes omit it
