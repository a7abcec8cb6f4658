"""Run an optimizer's `update` eagerly, on float64 copies of the rows that a batch touched."""

from collections.abc import Mapping, Sequence

import torch

from tbegen.errors import SpecError
from tbegen.spec import Optimizer, PerRow, Row
from tbegen.spec.optimizer import declaration, with_values


class _EagerRow(Row):
    """Assignment rebinds a member as Python would, after broadcasting to the member's shape."""

    def __init__(self, members: Mapping[str, torch.Tensor]) -> None:
        vars(self).update(members)

    def __setattr__(self, name: str, value: torch.Tensor | float, /) -> None:
        members = vars(self)
        if name == "step" or name not in members:
            allowed = ", ".join(member for member in members if member != "step")
            raise SpecError(
                f"update assigns to row.{name}; assign to one of {allowed}, or declare it as state"
            )
        tensor, shape = torch.as_tensor(value, dtype=torch.float64), members[name].shape
        try:
            members[name] = tensor if tensor.shape == shape else tensor.expand(shape).clone()
        except RuntimeError:
            raise SpecError(
                f"update assigns a value of shape {list(tensor.shape)} to row.{name}, which has "
                f"shape {list(shape)}; reduce over dim=-1 with keepdim=True for PerRow state"
            ) from None


def updated_rows(
    optimizer: Optimizer,
    hyperparameters: Sequence[float],
    step: int,
    grad: torch.Tensor,
    stored: Mapping[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    """New values for `stored`, which holds "weight" and state by name, all as `[n, 1 or dim]`."""
    declared = declaration(type(optimizer))
    floats = dict(zip(declared.hyperparameters, hyperparameters, strict=True))
    optimizer = with_values(optimizer, {name: _scalar(value) for name, value in floats.items()})
    members = {name: value.clone() for name, value in {**stored, "grad": grad}.items()}
    for name, state in declared.states.items():
        if name not in stored:
            shape = (len(grad), 1) if isinstance(state, PerRow) else grad.shape
            members[name] = grad.new_full(shape, state.initial_value(optimizer))
    row = _EagerRow({**members, "step": _scalar(step)})
    optimizer.update(row)
    return {name: getattr(row, name) for name in stored}


def _scalar(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64)
