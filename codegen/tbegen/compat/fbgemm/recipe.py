"""Turns FBGEMM's optimizer arguments into a tbegen optimizer."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import torch

from tbegen import optim
from tbegen.compat.fbgemm import formulas
from tbegen.compat.fbgemm.definitions import GlobalWeightDecayDefinition
from tbegen.compat.fbgemm.enums import (
    CounterWeightDecayMode,
    LearningRateMode,
    OptimType,
    WeightDecayMode,
    member_of,
)
from tbegen.compat.fbgemm.sparse_type import SparseType
from tbegen.errors import SpecError
from tbegen.spec import Optimizer


class OptimizerArgs(NamedTuple):
    """FBGEMM's record of the same name, with its defaults."""

    stochastic_rounding: bool = True
    gradient_clipping: bool = False
    max_gradient: float = 1.0
    max_norm: float = 0.0
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.0
    weight_decay_mode: int = 0
    """A CounterWeightDecayMode in the two counting modes, and otherwise `regularization_mode`."""
    eta: float = 0.001
    momentum: float = 0.9
    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: int = -1
    grad_sum_decay: int = -1
    tail_id_threshold: float = 0
    is_tail_id_thresh_ratio: int = 0
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0
    regularization_mode: int = 0
    use_rowwise_bias_correction: bool = False
    ar_alpha: float = 0.0
    ema_beta: float = 0.99
    min_shrinkage: float = 0.1


DEFAULT_LEARNING_RATE = 0.01

_ROWWISE_ADAGRADS = (
    OptimType.EXACT_ROWWISE_ADAGRAD,
    OptimType.EMAINPLACE_ROWWISE_ADAGRAD,
    OptimType.ENSEMBLE_ROWWISE_ADAGRAD,
)
_WITH_NARROW_STATE = (OptimType.PARTIAL_ROWWISE_ADAM, OptimType.ENSEMBLE_ROWWISE_ADAGRAD)
_FORMULA_ARGUMENTS = (
    *("max_norm", "eps", "beta1", "beta2", "weight_decay", "weight_decay_mode", "eta", "momentum"),
    *("ar_alpha", "ema_beta", "min_shrinkage"),
)


def float_dtype(precision: object, argument: str) -> torch.dtype:
    chosen = member_of(SparseType, precision, argument)
    if chosen not in (SparseType.FP32, SparseType.FP16, SparseType.BF16):
        raise SpecError(
            f"{argument} is {chosen.name}, which training does not support; use FP32, FP16 or "
            "BF16, and serve quantised rows with IntNBitTableBatchedEmbeddingBagsCodegen"
        )
    return chosen.as_dtype()


def regularization(mode: WeightDecayMode, counter: Any, cowclip: Any) -> dict[str, Any]:
    """The fields of OptimizerArgs that `weight_decay_mode` and its definitions set."""
    for needed, name, given in (
        (WeightDecayMode.COUNTER, "counter_based_regularization", counter),
        (WeightDecayMode.COWCLIP, "cowclip_regularization", cowclip),
    ):
        if (mode == needed) != (given is not None):
            raise SpecError(f"give {name} and weight_decay_mode={needed.name} together, or neither")
    fields: dict[str, Any] = {"regularization_mode": int(mode), "weight_decay_mode": int(mode)}
    if definition := counter or cowclip:
        fields["counter_halflife"] = definition.counter_halflife
        fields["weight_decay_mode"] = int(definition.counter_weight_decay_mode)
    if counter:
        fields["adjustment_iter"] = counter.adjustment_iter
        fields["adjustment_ub"] = counter.adjustment_ub
        fields["learning_rate_mode"] = int(counter.learning_rate_mode)
        fields["grad_sum_decay"] = int(counter.grad_sum_decay)
        fields["tail_id_threshold"] = counter.tail_id_threshold.val
        fields["is_tail_id_thresh_ratio"] = int(counter.tail_id_threshold.is_ratio)
    if cowclip:
        fields["weight_norm_coefficient"] = cowclip.weight_norm_coefficient
        fields["lower_bound"] = cowclip.lower_bound
    return fields


def state_dtypes(kind: object, given: Mapping[str, Any] | None) -> dict[str, torch.dtype]:
    dtypes = dict.fromkeys(("momentum1", "momentum2"), torch.float32)
    for name, precision in (given or {}).items():
        if name not in dtypes:
            raise SpecError(f"optimizer_state_dtypes names {name!r}; use one of {list(dtypes)}")
        dtypes[name] = float_dtype(precision, f"optimizer_state_dtypes[{name!r}]")
        if dtypes[name] != torch.float32 and kind not in _WITH_NARROW_STATE:
            raise SpecError(
                "optimizer_state_dtypes serves only PARTIAL_ROWWISE_ADAM and "
                "ENSEMBLE_ROWWISE_ADAGRAD; leave it out, or pass a tbegen.Optimizer whose state "
                "has that dtype"
            )
    return dtypes


def refuse_overrides(optimizer: Optimizer, learning_rate: float, args: OptimizerArgs) -> None:
    """A tbegen optimizer holds its own hyperparameters, which no argument may contradict."""
    defaults = {**OptimizerArgs()._asdict(), "learning_rate": DEFAULT_LEARNING_RATE}
    given = {**args._asdict(), "learning_rate": learning_rate}
    for name in ("learning_rate", *_FORMULA_ARGUMENTS):
        own = getattr(optimizer, "lr" if name == "learning_rate" else name, None)
        if given[name] not in (defaults[name], own):
            raise SpecError(
                f"{name} is {given[name]!r}, but optimizer is {optimizer!r}, which has its own "
                f"fields; leave {name} out and set them instead"
            )


@attrs.frozen
class Recipe:
    """All that decides the per-row update, apart from the learning rate."""

    kind: OptimType | Optimizer
    args: OptimizerArgs
    global_decay: GlobalWeightDecayDefinition | None
    state_dtypes: Mapping[str, torch.dtype]
    pooled: bool

    def __attrs_post_init__(self) -> None:
        if self.args.use_rowwise_bias_correction and self.kind != OptimType.ADAM:
            raise SpecError("use_rowwise_bias_correction serves only OptimType.ADAM; leave it off")
        if self.args.regularization_mode == WeightDecayMode.DECOUPLE_GLOBAL and (
            self.global_decay is None or self.kind != OptimType.EXACT_ROWWISE_ADAGRAD
        ):
            raise SpecError(
                "weight_decay_mode is DECOUPLE_GLOBAL; give global_weight_decay with it, and "
                "optimizer=OptimType.EXACT_ROWWISE_ADAGRAD"
            )
        if self.args.gradient_clipping and not self.args.max_gradient >= 0:
            raise SpecError(f"max_gradient is {self.args.max_gradient!r}; use 0 or more")

    def optimizer(self, lr: float) -> Optimizer | None:
        kind, args = self.kind, self.args
        if isinstance(kind, Optimizer):
            return kind
        if kind in _ROWWISE_ADAGRADS:
            return self._rowwise_adagrad(lr)
        adam = (lr, args.beta1, args.beta2, args.eps, args.weight_decay)
        match kind:
            case OptimType.NONE:
                return None
            case OptimType.EXACT_SGD:
                return optim.SGD(lr)
            case OptimType.EXACT_ADAGRAD:
                return optim.Adagrad(lr, eps=args.eps)
            case OptimType.ADAM:
                per_row = args.use_rowwise_bias_correction
                return optim.Adam(
                    *adam, decoupled_weight_decay=True, rowwise_bias_correction=per_row
                )
            case OptimType.PARTIAL_ROWWISE_ADAM:
                return formulas.partial_rowwise_adam(*self.state_dtypes.values())(*adam)
            case OptimType.LAMB:
                return formulas.PureLAMB(*adam)
            case OptimType.PARTIAL_ROWWISE_LAMB:
                return formulas.PurePartialRowwiseLAMB(*adam)
            case OptimType.LARS_SGD:
                return formulas.PureLARS(lr, args.momentum, args.eta, args.weight_decay)
            case OptimType.ROWWISE_RMSPROP_AR:
                return formulas.RowwiseRMSpropAR(
                    lr, args.eps, args.ar_alpha, args.ema_beta, args.min_shrinkage
                )
        raise SpecError(
            f"optimizer is OptimType.{kind.name}, which FBGEMM does not implement either; use "
            "another, such as EXACT_SGD or EXACT_ROWWISE_ADAGRAD, or any tbegen.Optimizer"
        )

    def _rowwise_adagrad(self, lr: float) -> Optimizer:
        args, mode = self.args, self.args.regularization_mode
        common = (lr, args.eps, args.weight_decay)
        if mode in (WeightDecayMode.L2, WeightDecayMode.DECOUPLE):
            decoupled = mode == WeightDecayMode.DECOUPLE
            return formulas.DecayingRowwiseAdagrad(*common, args.max_norm, decoupled)
        if mode == WeightDecayMode.NONE or self.kind != OptimType.EXACT_ROWWISE_ADAGRAD:
            return optim.RowwiseAdagrad(lr, args.eps, max_norm=args.max_norm)
        if mode == WeightDecayMode.DECOUPLE_GLOBAL and self.global_decay:
            start = self.global_decay.start_iter if self.pooled else math.inf
            return formulas.GlobalDecayRowwiseAdagrad(
                *common, args.max_norm, start, self.global_decay.lower_bound
            )
        counting = (*common, CounterWeightDecayMode(args.weight_decay_mode), args.counter_halflife)
        if mode == WeightDecayMode.COWCLIP:
            return formulas.CowClipRowwiseAdagrad(
                *counting, args.weight_norm_coefficient, args.lower_bound
            )
        return formulas.CounterRowwiseAdagrad(
            *counting,
            LearningRateMode(args.learning_rate_mode),
            args.adjustment_iter,
            args.adjustment_ub,
            args.tail_id_threshold,
            bool(args.is_tail_id_thresh_ratio),
        )
