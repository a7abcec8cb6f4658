"""Work on whole tables that some of FBGEMM's optimizers do before the lookup of step `t`."""

from collections.abc import Iterable, Mapping

import torch

from tbegen.compat.fbgemm.enums import StepMode
from tbegen.errors import SpecError


def schedule(definition: object, argument: str) -> dict[str, float]:
    """An EMA or ensemble definition as the dict that FBGEMM's methods take."""
    fields = {name: float(value) for name, value in vars(definition).items()}
    for period in ("step_ema", "step_swap"):
        if not fields.get(period, 1) >= 1:
            raise SpecError(f"{argument}.{period} is {fields[period]}; use 1 or more")
    return fields


def average_halves(weights: Iterable[torch.Tensor], mode: Mapping[str, float], t: int) -> None:
    """Move the right half of every row towards its left half."""
    if t % int(mode["step_ema"]) == 0 and t >= int(mode["step_start"]):
        for weight in weights:
            fast, slow = weight.chunk(2, dim=1)
            slow.lerp_(fast, mode["step_ema_coef"])


def average_and_swap(
    weights: Iterable[torch.Tensor],
    shadows: Iterable[torch.Tensor],
    mode: Mapping[str, float],
    t: int,
) -> None:
    """Average each table into its shadow, and now and then replace the table by the shadow."""
    averages, swaps = (t % int(mode[period]) == 0 for period in ("step_ema", "step_swap"))
    if not (averages or swaps):
        return
    kept = mode["step_ema_coef"] if t > int(mode["step_start"]) else 0.0
    for weight, shadow in zip(weights, shadows, strict=True):
        if averages:
            shadow.lerp_(weight.to(shadow.dtype), 1 - kept)
        if swaps:
            weight.copy_(shadow)
        if averages and mode["step_mode"] == StepMode.NONE:
            shadow.zero_()


def refresh_maximum(
    maximum: torch.Tensor, counters: Iterable[torch.Tensor], period: int, t: int
) -> None:
    if period > 0 and t % period == 0:
        greatest = [each.max().to(maximum.device) for each in counters if each.numel()]
        if greatest:
            maximum.copy_(torch.stack(greatest).max() + 1)
