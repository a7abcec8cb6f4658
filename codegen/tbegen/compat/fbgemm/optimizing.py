"""The fused class's optimizer: its hyperparameters, and its passes over whole tables."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from tbegen.compat.fbgemm import formulas, passes
from tbegen.compat.fbgemm.definitions import GlobalWeightDecayDefinition
from tbegen.compat.fbgemm.enums import OptimType
from tbegen.compat.fbgemm.flat import FlatTensors
from tbegen.compat.fbgemm.recipe import Recipe
from tbegen.errors import SpecError
from tbegen.nn.param_groups import GroupReader
from tbegen.runtime.compiling import uncompiled
from tbegen.runtime.scaling import Scaling
from tbegen.spec import Optimizer
from tbegen.spec.optimizer import declaration, options

_ADJUSTABLE = ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound")
_AVERAGING = (OptimType.EMAINPLACE_ROWWISE_ADAGRAD, OptimType.ENSEMBLE_ROWWISE_ADAGRAD)


class Hyperparameters:
    """`averaging` is the schedule of EMA or the ensemble; `period` is the counter maximum's."""

    def __init__(
        self,
        recipe: Recipe,
        lr: float,
        averaging: Mapping[str, float],
        period: int,
        scaling: Scaling,
    ) -> None:
        dtype = torch.float64 if isinstance(recipe.kind, Optimizer) else torch.float32
        self.rate = torch.tensor(lr, dtype=dtype, device="cpu")
        self.recipe, self.scaling = recipe, scaling
        self.passed_step: int | None = None
        """The step whose pass has been made. One backward may have several lookups."""
        self._averaging, self._period = averaging, period
        self.follow(recipe, lr)

    @property
    def global_decay(self) -> GlobalWeightDecayDefinition:
        return self.recipe.global_decay or GlobalWeightDecayDefinition()

    def optimizer(self) -> Optimizer | None:
        return self.recipe.optimizer(self.rate.item())

    def follow(self, recipe: Recipe, lr: float) -> None:
        """Take the hyperparameters from `recipe`, if they are valid."""
        old, new = self.optimizer(), recipe.optimizer(lr)
        if new and old and (type(new), options(new)) != (type(old), options(old)):
            raise SpecError(f"{new!r} needs other kernels than {old!r}; construct a new module")
        self.recipe = recipe
        self.values = GroupReader(new).defaults() if new else {}
        self.decays_globally = isinstance(new, formulas.GlobalDecayRowwiseAdagrad)
        self._counts = isinstance(new, formulas.CounterRowwiseAdagrad)
        self._averages = recipe.kind in _AVERAGING
        self.rate.fill_(lr)

    def change(self, given: Mapping[str, float]) -> None:
        recipe, changes = self.recipe, {key: float(value) for key, value in given.items()}
        kind: Any = recipe.kind
        own = isinstance(kind, Optimizer)
        allowed = declaration(type(kind)).hyperparameters if own else _ADJUSTABLE
        if unknown := [key for key in changes if key not in allowed]:
            raise NotImplementedError(f"{unknown[0]!r} cannot be set; use one of {list(allowed)}")
        lr = changes.get("lr", self.rate.item())
        if own:
            self.follow(attrs.evolve(recipe, kind=attrs.evolve(kind, **changes)), lr)
            return
        changes.pop("lr", None)
        bound = changes.pop("lower_bound", self.global_decay.lower_bound)
        decay = GlobalWeightDecayDefinition(self.global_decay.start_iter, bound)
        args = recipe.args._replace(**changes)  # type: ignore[arg-type]
        self.follow(attrs.evolve(recipe, args=args, global_decay=decay), lr)

    def begin_step(self, group: dict[str, Any], flat: FlatTensors, training: bool) -> None:
        """Fix, in a param group, the values with which this lookup's backward will update."""
        group.update(self.values)
        if "lr" in self.values:
            group["lr"] = self.rate.clone() if torch.compiler.is_compiling() else self.rate.item()
        if self._counts:
            group["max_counter"] = flat.named["max_counter"].view(())
        if self.decays_globally and not training:
            group["start_iter"] = math.inf
        if self._counts or (self._averages and training):
            self._pass_over_tables(flat)

    def missed_decay(self, flat: FlatTensors, joint_ids: Tensor) -> Tensor:
        """What the coming update will multiply each id's row by, before its usual work."""
        step, values = flat.named["iter"] + 1, self.values
        kept = 1 - self.rate * values["weight_decay"]
        last = (_last_steps_on_host if flat.managed_names() else _last_steps)(flat, joint_ids)
        left = formulas.missed_decay(last, step, kept, values["lower_bound"])
        return torch.where(step >= values["start_iter"], left, 1.0)

    @uncompiled
    def _pass_over_tables(self, flat: FlatTensors) -> None:
        step = int(flat.named["iter"]) + 1
        if step == self.passed_step:
            return
        self.passed_step = step
        if self._counts:
            maximum, counters = flat.named["max_counter"], flat.each("row_counter")
            passes.refresh_maximum(maximum, counters, self._period, step)
        elif self.recipe.kind == OptimType.EMAINPLACE_ROWWISE_ADAGRAD:
            passes.average_halves(flat.each("weights"), self._averaging, step)
        else:
            weights, shadows = flat.each("weights"), flat.each("momentum2")
            passes.average_and_swap(weights, shadows, self._averaging, step)


def _last_steps(flat: FlatTensors, joint_ids: Tensor) -> Tensor:
    return flat.joined("prev_iter")[joint_ids]


@uncompiled
def _last_steps_on_host(flat: FlatTensors, joint_ids: Tensor) -> Tensor:
    return _last_steps(flat, joint_ids.cpu()).to(joint_ids.device)
