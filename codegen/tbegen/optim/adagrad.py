"""Optimizers that scale each step by a sum or an average of squared gradients."""

import attrs
import torch

from tbegen.optim.fields import fraction, non_negative, nonzero
from tbegen.spec import Optimizer, PerElement, PerRow, Row


@attrs.frozen
class Adagrad(Optimizer):
    """`torch.optim.Adagrad`."""

    lr: float = attrs.field(default=1e-2, validator=non_negative)
    lr_decay: float = attrs.field(default=0.0, validator=non_negative)
    weight_decay: float = attrs.field(default=0.0, validator=non_negative)
    initial_accumulator_value: float = attrs.field(default=0.0, validator=non_negative)
    eps: float = attrs.field(default=1e-10, validator=non_negative)
    has_weight_decay: bool = attrs.field(init=False, repr=False, default=nonzero("weight_decay"))
    sum = PerElement(init="initial_accumulator_value")

    def update(self, row: Row) -> None:
        grad = row.grad + self.weight_decay * row.weight if self.has_weight_decay else row.grad
        lr = self.lr / (1 + (row.step - 1) * self.lr_decay)
        row.sum += grad * grad
        row.weight -= lr * grad / (row.sum.sqrt() + self.eps)


@attrs.frozen
class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator a row, as FBGEMM defines it. `max_norm=0` sets no limit."""

    lr: float = attrs.field(default=1e-2, validator=non_negative)
    eps: float = attrs.field(default=1e-8, validator=non_negative)
    weight_decay: float = attrs.field(default=0.0, validator=non_negative)
    max_norm: float = attrs.field(default=0.0, validator=non_negative)
    decoupled_weight_decay: bool = False
    has_weight_decay: bool = attrs.field(init=False, repr=False, default=nonzero("weight_decay"))
    has_max_norm: bool = attrs.field(init=False, repr=False, default=nonzero("max_norm"))
    sum = PerRow()

    def update(self, row: Row) -> None:
        grad = row.grad
        if self.has_weight_decay and self.decoupled_weight_decay:
            row.weight *= 1 - self.lr * self.weight_decay
        elif self.has_weight_decay:
            grad = grad + self.weight_decay * row.weight
        row.sum += (grad * grad).mean(dim=-1, keepdim=True)
        row.weight -= self.lr / (row.sum.sqrt() + self.eps) * grad
        if self.has_max_norm:
            row.weight *= (self.max_norm / row.weight.norm(dim=-1, keepdim=True)).clamp(max=1.0)


@attrs.frozen
class RMSprop(Optimizer):
    """`torch.optim.RMSprop`."""

    lr: float = attrs.field(default=1e-2, validator=non_negative)
    alpha: float = attrs.field(default=0.99, validator=fraction)
    eps: float = attrs.field(default=1e-8, validator=non_negative)
    weight_decay: float = attrs.field(default=0.0, validator=non_negative)
    momentum: float = attrs.field(default=0.0, validator=non_negative)
    centered: bool = False
    has_momentum: bool = attrs.field(init=False, repr=False, default=nonzero("momentum"))
    square_avg = PerElement()
    momentum_buffer = PerElement()
    grad_avg = PerElement()

    def update(self, row: Row) -> None:
        grad = row.grad + self.weight_decay * row.weight
        row.square_avg = self.alpha * row.square_avg + (1 - self.alpha) * grad * grad
        variance = row.square_avg
        if self.centered:
            row.grad_avg = self.alpha * row.grad_avg + (1 - self.alpha) * grad
            # Rounding can take the difference below zero.
            variance = (variance - row.grad_avg * row.grad_avg).clamp(min=0.0)
        direction = grad / (variance.sqrt() + self.eps)
        if self.has_momentum:
            direction = self.momentum * row.momentum_buffer + direction
            row.momentum_buffer = direction
        row.weight -= self.lr * direction


@attrs.frozen
class Adadelta(Optimizer):
    """`torch.optim.Adadelta`."""

    lr: float = attrs.field(default=1.0, validator=non_negative)
    rho: float = attrs.field(default=0.9, validator=fraction)
    eps: float = attrs.field(default=1e-6, validator=non_negative)
    weight_decay: float = attrs.field(default=0.0, validator=non_negative)
    square_avg = PerElement()
    acc_delta = PerElement()

    def update(self, row: Row) -> None:
        grad = row.grad + self.weight_decay * row.weight
        row.square_avg = self.rho * row.square_avg + (1 - self.rho) * grad * grad
        delta = ((row.acc_delta + self.eps) / (row.square_avg + self.eps)).sqrt() * grad
        row.acc_delta = self.rho * row.acc_delta + (1 - self.rho) * delta * delta
        row.weight -= self.lr * delta


@attrs.frozen
class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013).

    `linear` holds the paper's z times `lr`. At a constant rate the weights are the paper's; under
    a schedule the rate applies to new gradients only, and may be zero.
    """

    lr: float = attrs.field(default=1e-3, validator=non_negative)
    beta: float = attrs.field(default=0.0, validator=non_negative)
    l1: float = attrs.field(default=0.0, validator=non_negative)
    l2: float = attrs.field(default=0.0, validator=non_negative)
    initial_accumulator_value: float = attrs.field(default=0.1, validator=non_negative)
    sum = PerElement(init="initial_accumulator_value")
    linear = PerElement()

    def update(self, row: Row) -> None:
        old_root = row.sum.sqrt()
        row.sum += row.grad * row.grad
        root = row.sum.sqrt()
        row.linear += self.lr * row.grad - (root - old_root) * row.weight
        threshold = self.lr * self.l1
        shrunk = threshold * row.linear.sign() - row.linear
        curvature = root + (self.beta + self.lr * self.l2)
        row.weight = torch.where(row.linear.abs() <= threshold, 0.0, shrunk / curvature)
