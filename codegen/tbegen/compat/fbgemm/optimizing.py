"""The fused class's optimizer: its hyperparameters, its step, and its passes over whole tables."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from tbegen.compat.fbgemm import formulas, passes
from tbegen.compat.fbgemm.definitions import GlobalWeightDecayDefinition
from tbegen.compat.fbgemm.enums import CounterWeightDecayMode, OptimType, WeightDecayMode
from tbegen.compat.fbgemm.flat_checkpoint import SavedFlatTables
from tbegen.compat.fbgemm.recipe import OptimizerArgs, Recipe
from tbegen.errors import SpecError
from tbegen.nn.param_groups import GroupReader
from tbegen.runtime.compiling import uncompiled
from tbegen.spec import Optimizer
from tbegen.spec.optimizer import declaration, options
from tbegen.spec.validation import whole_number

_ADJUSTABLE = ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound")


class OptimizedTables(SavedFlatTables):
    learning_rate_tensor: Tensor
    _recipe: Recipe
    _emainplace_mode: dict[str, float]
    _ensemble_mode: dict[str, float]
    _max_counter_update_freq: int
    _passed_step: int | None = None

    @property
    def optimizer_args(self) -> OptimizerArgs:
        return self._recipe.args

    @optimizer_args.setter
    def optimizer_args(self, args: OptimizerArgs) -> None:
        if bool(args.stochastic_rounding) != self.stochastic_rounding:
            raise SpecError("stochastic_rounding is part of the kernels; construct a new module")
        self._follow(attrs.evolve(self._recipe, args=args), self.get_learning_rate())

    @property
    def gwd_start_iter(self) -> int:
        return (self._recipe.global_decay or GlobalWeightDecayDefinition()).start_iter

    @property
    def gwd_lower_bound(self) -> float:
        return (self._recipe.global_decay or GlobalWeightDecayDefinition()).lower_bound

    @property
    def iter_cpu(self) -> Tensor:
        """There is one counter, so this is `iter`, wherever that is."""
        return self.iter

    def get_learning_rate(self) -> float:
        return self.learning_rate_tensor.item()

    def set_learning_rate(self, lr: float) -> None:
        """Takes effect with the next lookup, as every hyperparameter does."""
        self._require_optimizer("set_learning_rate")
        if "lr" in self._values and 0 <= lr < math.inf:
            self.learning_rate_tensor.fill_(lr)
        else:
            self.update_hyper_parameters({"lr": lr})

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """With a `tbegen.Optimizer`, the keys are its float fields."""
        self._require_optimizer("update_hyper_parameters")
        recipe, changes = self._recipe, {key: float(value) for key, value in params_dict.items()}
        kind: Any = recipe.kind
        own = isinstance(kind, Optimizer)
        allowed = declaration(type(kind)).hyperparameters if own else _ADJUSTABLE
        if unknown := [key for key in changes if key not in allowed]:
            raise NotImplementedError(f"{unknown[0]!r} cannot be set; use one of {list(allowed)}")
        lr = changes.get("lr", self.get_learning_rate())
        if own:
            self._follow(attrs.evolve(recipe, kind=attrs.evolve(kind, **changes)), lr)
            return
        changes.pop("lr", None)
        bound = changes.pop("lower_bound", self.gwd_lower_bound)
        decay = GlobalWeightDecayDefinition(self.gwd_start_iter, bound)
        args = recipe.args._replace(**changes)  # type: ignore[arg-type]
        self._follow(attrs.evolve(recipe, args=args, global_decay=decay), lr)

    def set_optimizer_step(self, step: int) -> None:
        """Set the number of updates made so far."""
        self._require_optimizer("set_optimizer_step")
        self.iter.fill_(whole_number("step", step, 0, 2**63 - 1))
        self._passed_step = None

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """As `split_optimizer_states`, by name."""
        keys = [store.key for name, store in self._stores.items() if name != "weights"]
        args = self.optimizer_args
        lazy = (WeightDecayMode.COUNTER, CounterWeightDecayMode.ADAGRADW)
        with_step = "prev_iter" in keys and (
            "row_counter" not in keys or (args.regularization_mode, args.weight_decay_mode) == lazy
        )
        step = {"iter": self.iter} if with_step else {}
        return [dict(zip(keys, s, strict=True)) | step for s in self.split_optimizer_states()]

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zero the rows, and accumulators, that slice `buffer_ids[j]` names in feature `j`'s table.

        That feature is `logical_table_ids[j]`. Only EXACT_ROWWISE_ADAGRAD is affected.
        """
        self._require_optimizer("reset_embedding_weight_momentum")
        if self.optimizer != OptimType.EXACT_ROWWISE_ADAGRAD:
            return
        ends, chosen = pruned_indices_offsets.tolist(), []
        for feature, part in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            whole_number("one of logical_table_ids", feature, 0, len(self.feature_table_map) - 1)
            whole_number("one of buffer_ids", part, 0, len(ends) - 2)
            table = self.feature_table_map[feature]
            ids = pruned_indices[ends[part] : ends[part + 1]].to(self.current_device).long()
            if ((ids < 0) | (ids >= self._tables[table].rows)).any():
                raise IndexError(
                    f"slice {part} of pruned_indices has an id out of range for table {table}, "
                    f"which has {self._tables[table].rows} rows; correct the id"
                )
            chosen.append((table, ids))
        for views in (self._views("weights"), self._views("momentum1")):
            for table, ids in chosen:
                views[table].index_fill_(0, ids, 0)

    def ema_inplace(self, emainplace_mode: Mapping[str, float]) -> None:
        passes.average_halves(self._views("weights"), emainplace_mode, int(self.iter))

    def ensemble_and_swap(self, ensemble_mode: Mapping[str, float]) -> None:
        weights, shadows = self._views("weights"), self._views("momentum2")
        passes.average_and_swap(weights, shadows, ensemble_mode, int(self.iter))

    def _row_optimizer(self) -> Optimizer | None:
        return self._recipe.optimizer(self.get_learning_rate())

    def _follow(self, recipe: Recipe, lr: float) -> None:
        """Take the hyperparameters from `recipe`, if they are valid."""
        old, new = self._row_optimizer(), recipe.optimizer(lr)
        if new and old and (type(new), options(new)) != (type(old), options(old)):
            raise SpecError(f"{new!r} needs other kernels than {old!r}; construct a new module")
        self._recipe = recipe
        vars(self)["optimizer"] = recipe.kind  # which refuses assignment from outside
        self._values = GroupReader(new).defaults() if new else {}
        self._decays_globally = isinstance(new, formulas.GlobalDecayRowwiseAdagrad)
        self._counts = isinstance(new, formulas.CounterRowwiseAdagrad)
        self._averages = recipe.kind in (
            OptimType.EMAINPLACE_ROWWISE_ADAGRAD,
            OptimType.ENSEMBLE_ROWWISE_ADAGRAD,
        )
        self.learning_rate_tensor.fill_(lr)

    def _bind(self) -> None:
        super()._bind()
        self._groups = [c.optimizer.param_groups[0] for c in self._core if c.optimizer is not None]

    def _restore(self, *args: Any) -> None:
        super()._restore(*args)
        self._passed_step = None

    def _begin_step(self) -> None:
        """Fix the hyperparameters with which this lookup's backward will update."""
        for group in self._groups:
            group.update(self._values)
            if "lr" in self._values:
                rate = self.learning_rate_tensor
                group["lr"] = rate.clone() if torch.compiler.is_compiling() else rate.item()
            if self._counts:
                group["max_counter"] = self.max_counter.view(())
            if self._decays_globally and not self.training:
                group["start_iter"] = math.inf
        if self._counts or (self._averages and self.training):
            self._pass_over_tables()

    @uncompiled
    def _pass_over_tables(self) -> None:
        step = int(self.iter) + 1
        if step == self._passed_step:  # one backward may have several lookups
            return
        self._passed_step = step
        if self._counts:
            period = self._max_counter_update_freq
            passes.refresh_maximum(self.max_counter, self._flat("row_counter"), period, step)
        elif self.optimizer == OptimType.EMAINPLACE_ROWWISE_ADAGRAD:
            passes.average_halves(self._views("weights"), self._emainplace_mode, step)
        else:
            weights, shadows = self._views("weights"), self._views("momentum2")
            passes.average_and_swap(weights, shadows, self._ensemble_mode, step)

    def _missed_decay(self, joint_ids: Tensor) -> Tensor:
        """What the coming update will multiply each id's row by, before its usual work."""
        step, values = self.iter + 1, self._values
        kept = 1 - self.learning_rate_tensor * values["weight_decay"]
        last = self._flat("prev_iter")[joint_ids]
        left = formulas.missed_decay(last, step, kept, values["lower_bound"])
        return torch.where(step >= values["start_iter"], left, 1.0)
