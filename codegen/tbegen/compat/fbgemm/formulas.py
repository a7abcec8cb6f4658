"""The per-row updates that FBGEMM has and `tbegen.optim` lacks, as ordinary optimizers."""

import functools
import math
from typing import Any, ClassVar

import attrs
import torch

from tbegen import optim
from tbegen.compat.fbgemm.enums import CounterWeightDecayMode, LearningRateMode
from tbegen.optim.fields import fraction, non_negative
from tbegen.spec import Optimizer, PerElement, PerRow, Row


def _norm(values: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = values.norm(dim=-1, keepdim=True)
    return norm


def _mean_square(values: torch.Tensor) -> torch.Tensor:
    return (values * values).mean(dim=-1, keepdim=True)


def _steps_away(row: Row) -> torch.Tensor:
    """How many steps ago each row was last updated; 1 for its first update."""
    return torch.where(row.prev_iter == 0, 1.0, row.step - row.prev_iter)


def missed_decay(
    prev_iter: torch.Tensor, step: torch.Tensor, kept: Any, lower_bound: float
) -> torch.Tensor:
    """The share of a row left by the decay that it missed, at `kept` for each step away."""
    missed = (step - prev_iter - 1).clamp(min=0.0)
    return torch.where(prev_iter == 0, 1.0, (kept**missed).clamp(min=lower_bound))


@attrs.frozen
class DecayingRowwiseAdagrad(optim.RowwiseAdagrad):
    """Keeps the decay term at `weight_decay=0`, since `update_hyper_parameters` may raise it."""

    has_weight_decay: bool = attrs.field(default=True, init=False, repr=False)


@attrs.frozen
class GlobalDecayRowwiseAdagrad(DecayingRowwiseAdagrad):
    """Makes up, from `start_iter` on, for the decoupled decay that a row missed while absent."""

    decoupled_weight_decay: bool = attrs.field(default=True, init=False, repr=False)
    start_iter: float = 0.0
    lower_bound: float = 0.0
    prev_iter = PerRow()

    def update(self, row: Row) -> None:
        active = (row.step >= self.start_iter) & (self.weight_decay > 0)
        kept = 1 - self.lr * self.weight_decay
        left = missed_decay(row.prev_iter, row.step, kept, self.lower_bound)
        row.weight *= torch.where(active, left, 1.0)
        row.prev_iter = torch.where(active, row.step, row.prev_iter)
        super().update(row)


@attrs.frozen
class _CountingRowwiseAdagrad(Optimizer):
    """Row-wise Adagrad that also counts each row's updates, forgetting them by `halflife`."""

    lr: float = attrs.field(default=1e-2, validator=non_negative)
    eps: float = attrs.field(default=1e-8, validator=non_negative)
    weight_decay: float = attrs.field(default=0.0, validator=non_negative)
    decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    halflife: int = -1
    sum = PerRow()
    prev_iter = PerRow()
    row_counter = PerRow()

    def update(self, row: Row) -> None:
        if self.halflife > 0:
            row.row_counter *= torch.exp(_steps_away(row) * (-math.log(2) / self.halflife))
        row.row_counter = 1.0 if self.halflife == 0 else row.row_counter + 1
        penalised = row.grad
        if self.decay_mode is CounterWeightDecayMode.L2:
            penalised = row.grad + self.weight_decay * row.weight
        row.sum += _mean_square(penalised)
        kept, rate = self._adjusted(row, self.lr / (row.sum.sqrt() + self.eps), penalised)
        row.weight = kept * row.weight - rate * row.grad
        row.prev_iter = row.step

    def _adjusted(
        self, row: Row, rate: torch.Tensor, penalised: torch.Tensor
    ) -> tuple[torch.Tensor | float, torch.Tensor]:
        """The factors of the row and of its gradient, given Adagrad's own rate."""
        raise NotImplementedError


@attrs.frozen
class CounterRowwiseAdagrad(_CountingRowwiseAdagrad):
    """Scales decay and rate by a row's count. `max_counter` is the largest in the tables."""

    rate_mode: LearningRateMode = LearningRateMode.EQUAL
    adjustment_iter: float = -1.0
    adjustment_ub: float = 1.0
    threshold: float = 0.0
    threshold_is_ratio: bool = False
    max_counter: float = 1.0

    def _adjusted(
        self, row: Row, rate: torch.Tensor, penalised: torch.Tensor
    ) -> tuple[torch.Tensor | float, torch.Tensor]:
        count, adjusted = row.row_counter, self._rate_by_count(row.row_counter, rate)
        kept: Any = 1.0
        if self.decay_mode is CounterWeightDecayMode.L2:
            kept = 1 - self.halflife / count * self.weight_decay * rate
        elif self.decay_mode is CounterWeightDecayMode.DECOUPLE:
            kept = 1 - self.halflife / count * self.weight_decay * self.lr
        elif self.decay_mode is CounterWeightDecayMode.ADAGRADW:
            if self.halflife == -1:
                adjusted = rate * count.sqrt()
            elif self.halflife == -2:
                capped = (self.lr * count).clamp(max=self.adjustment_ub)
                adjusted = capped / (row.sum.sqrt() + self.eps)
            kept = 1 - self.lr * self.weight_decay
            left = kept ** (torch.minimum(_steps_away(row), row.step - self.adjustment_iter) - 1)
            kept, adjusted = kept * left, adjusted * left
        started = row.step > self.adjustment_iter
        return torch.where(started, kept, 1.0), torch.where(started, adjusted, rate)

    def _rate_by_count(self, count: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
        if self.rate_mode is LearningRateMode.EQUAL:
            return rate
        share = (count + 1) / self.max_counter
        if self.rate_mode is LearningRateMode.TAIL_ID_LR_INCREASE:
            changed = rate * (share**-self.adjustment_ub).clamp(1.0, 10.0)
        elif self.rate_mode is LearningRateMode.TAIL_ID_LR_DECREASE:
            changed = rate * (share**self.adjustment_ub).clamp(0.1, 1.0)
        else:
            changed = self.lr / ((self.adjustment_ub * count).sqrt() + self.eps)
        threshold: Any = self.threshold
        if self.threshold_is_ratio:
            threshold = torch.floor(threshold * self.max_counter)
        return torch.where(count > threshold, changed, rate)


@attrs.frozen
class CowClipRowwiseAdagrad(_CountingRowwiseAdagrad):
    """CowClip (Zheng et al., 2023): limits a row's gradient by the row's norm and its count."""

    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0

    def _adjusted(
        self, row: Row, rate: torch.Tensor, penalised: torch.Tensor
    ) -> tuple[torch.Tensor | float, torch.Tensor]:
        scale = (self.weight_norm_coefficient * _norm(row.weight)).clamp(min=self.lower_bound)
        limit, size = row.row_counter * scale, _norm(penalised)
        rate = rate * torch.where(size > limit, limit / size, 1.0)
        if self.decay_mode is CounterWeightDecayMode.L2:
            return 1 - self.weight_decay * rate, rate
        if self.decay_mode is CounterWeightDecayMode.DECOUPLE:
            return 1 - self.weight_decay * self.lr, rate
        return 1.0, rate


@attrs.frozen
class RowwiseRMSpropAR(Optimizer):
    """Row-wise RMSprop that shrinks a row by how long it was absent."""

    lr: float = attrs.field(default=1e-2, validator=non_negative)
    eps: float = attrs.field(default=1e-8, validator=non_negative)
    ar_alpha: float = 0.0
    ema_beta: float = attrs.field(default=0.99, validator=fraction)
    min_shrinkage: float = 0.1
    sum = PerRow()
    prev_iter = PerRow()

    def update(self, row: Row) -> None:
        row.sum = self.ema_beta * row.sum + (1 - self.ema_beta) * _mean_square(row.grad)
        lost = (self.lr * self.ar_alpha * _steps_away(row)).clamp(0.0, 1.0)
        kept = (1 - lost).clamp(min=self.min_shrinkage)
        row.weight = kept * row.weight - self.lr / (row.sum.sqrt() + self.eps) * row.grad
        row.prev_iter = row.step


@attrs.frozen
class PureLAMB(optim.LAMB):
    """A row of zeros never moves, as in FBGEMM. Nor does one for which FBGEMM divides by zero."""

    _TRUST_AT_ZERO: ClassVar[float] = 0.0


@attrs.frozen
class PurePartialRowwiseLAMB(optim.PartialRowwiseLAMB):
    _TRUST_AT_ZERO: ClassVar[float] = 0.0


@attrs.frozen
class PureLARS(optim.LARS):
    """Likewise, and it keeps its buffer at `momentum=0`, since FBGEMM's checkpoints hold one."""

    has_momentum: bool = attrs.field(default=True, init=False, repr=False)
    _TRUST_AT_ZERO: ClassVar[float] = 0.0


@functools.cache
def partial_rowwise_adam(first: torch.dtype, second: torch.dtype) -> type[optim.PartialRowwiseAdam]:
    """The class that stores its two moments in these dtypes."""
    if first == second == torch.float32:
        return optim.PartialRowwiseAdam

    @attrs.frozen
    class NarrowPartialRowwiseAdam(optim.PartialRowwiseAdam):
        exp_avg = PerElement(dtype=first)
        exp_avg_sq = PerRow(dtype=second)

    return NarrowPartialRowwiseAdam
