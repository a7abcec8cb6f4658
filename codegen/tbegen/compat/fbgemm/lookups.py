"""The fused class's lookups: FBGEMM's options around the runtime's own."""

import functools

import attrs
import torch
from torch import Tensor

from tbegen.compat.fbgemm import gradient_options
from tbegen.compat.fbgemm.enums import BoundsCheckMode
from tbegen.compat.fbgemm.flat import FlatTensors
from tbegen.compat.fbgemm.gradient_lookup import GradientLookup
from tbegen.compat.fbgemm.guard import Guard, scaled
from tbegen.compat.fbgemm.optimizing import Hyperparameters
from tbegen.compiler import Plan
from tbegen.engine import Batch
from tbegen.nn.param_groups import FusedOptimizer
from tbegen.runtime import FusedLookup, TableGroup, torch_private, traced


@attrs.frozen
class Options:
    bounds_mode: BoundsCheckMode
    writes_back: bool
    """Whether only the first occurrence of an id has a gradient."""
    first_feature_only: bool


def _guard(flat: FlatTensors, plan: Plan, backend: str, options: Options) -> Guard:
    rows, warning = flat.named["rows_per_table"], flat.named["bounds_check_warning"]
    return Guard(options.bounds_mode, plan.signature.pooling, rows, warning, backend)


class SparseLookups:
    """For OptimType.NONE, whose parameter gets a sparse gradient."""

    def __init__(self, flat: FlatTensors, plan: Plan, backend: str, options: Options) -> None:
        self.guard = guard = _guard(flat, plan, backend, options)
        self._first_rows = flat.named["hash_size_cumsum"]
        self._lookup = GradientLookup(
            flat.tables, flat.features, plan.signature, backend, guard.skipped
        )

    def pool(self, weights: Tensor, batch: Batch, wanted: Tensor | None) -> Tensor:
        """`wanted` is `feature_requires_grad`."""
        batch = gradient_options.mask_weights(self.guard, self.guard.repaired(batch), wanted)
        return self._lookup(weights, batch, self.guard.joint_ids(batch, self._first_rows))


class FusedLookups:
    """Bound to the tensors on their present device. A module that moves makes another."""

    def __init__(
        self,
        flat: FlatTensors,
        plan: Plan,
        backend: str,
        options: Options,
        hyperparameters: Hyperparameters,
        replaces: "FusedLookups | None",
    ) -> None:
        assert plan.signature.optimizer is not None
        self._flat, self._options, self._hyperparameters = flat, options, hyperparameters
        self.guard = _guard(flat, plan, backend, options)
        self.group = TableGroup(plan, flat.storage(plan, self.guard.skipped), backend)
        self.follow = functools.partial(flat.follow, self.group)
        optimizer = FusedOptimizer(plan.signature.optimizer, hyperparameters.scaling.scaler)
        self._param_group = optimizer.param_groups[0]
        self._fused: FusedLookup = FusedLookup(
            self.group, optimizer, replaces=replaces._fused if replaces else None
        )
        self._fused.before_traced_lookup = self.follow
        self._is_meta = flat.device.type == "meta"
        self._is_pooled = plan.signature.pooling != "none"
        self._has_rows = any(table.rows for table in flat.tables)

    def pool(self, batch: Batch, wanted: Tensor | None, training: bool) -> Tensor:
        """`wanted` is `feature_requires_grad`."""
        guard, options, flat, own = self.guard, self._options, self._flat, self._hyperparameters
        if not torch.compiler.is_compiling():
            self.follow()
        if torch.is_grad_enabled():
            own.begin_step(self._param_group, flat, training)
        decays = own.decays_globally and training and self._has_decay_to_make_up()
        if not (decays or options.writes_back or gradient_options.masks_weights(batch, wanted)):
            return guard.look_up(self._look_up, batch)

        # The rest indexes tensors by the ids or the offsets, so these are checked first.
        batch = gradient_options.mask_weights(guard, guard.repaired(batch), wanted)
        if decays:
            left = own.missed_decay(flat, guard.joint_ids(batch, flat.named["hash_size_cumsum"]))
            return self._look_up_apart(scaled(batch, left), batch)
        if options.writes_back:
            first = gradient_options.first_occurrences(guard, batch, options.first_feature_only)
            if self._is_pooled:
                return self._look_up_apart(batch, scaled(batch, first.float()))
            rows = self._look_up(batch)
            return torch.where(first[:, None], rows, rows.detach())
        return self._look_up(batch)

    def _has_decay_to_make_up(self) -> bool:
        decay: float = self._hyperparameters.values["weight_decay"]
        return self._is_pooled and self._has_rows and decay > 0

    def _look_up(self, batch: Batch) -> Tensor:
        if not (torch.compiler.is_compiling() or self._is_meta):
            return self._fused(batch)
        if not (torch_private.is_exporting() or self._is_meta):
            return self._fused.compiled(batch)
        output: Tensor = traced.lookup(self._flat.views("weights"), *batch, self._fused.layout)
        return output

    def _look_up_apart(self, for_value: Batch, for_gradient: Batch) -> Tensor:
        with torch.no_grad():
            value = self._look_up(for_value)
        if not torch.is_grad_enabled():
            return value
        return gradient_options.substitute(self._look_up(for_gradient), value)
