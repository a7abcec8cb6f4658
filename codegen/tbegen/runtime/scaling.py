"""Loss scaling, for updates that run inside backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tbegen.engine import Lookup
from tbegen.errors import SpecError, TrainingError
from tbegen.runtime import torch_private


def is_float16_autocast(device_type: str) -> bool:
    return (
        torch.is_autocast_enabled(device_type)
        and torch.get_autocast_dtype(device_type) == torch.float16
    )


class Scaling:
    """What a module was told by `grad_scaler=`."""

    def __init__(self, scaler: torch.amp.GradScaler | None) -> None:
        if not isinstance(scaler, torch.amp.GradScaler | None):
            raise SpecError(f"grad_scaler is {scaler!r:.100}; pass a torch.amp.GradScaler, or None")
        self.scaler = scaler

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scaling":
        """A copy of the scaler would keep its scale while the loop's moved on."""
        return Scaling(memo.get(id(self.scaler), self.scaler))

    def require_scaler(self) -> None:
        if self.scaler is None:
            raise TrainingError(
                "tables that update inside backward are training under float16 autocast, where "
                "they would take a scaled gradient for the true one; pass your GradScaler as "
                "grad_scaler=, or GradScaler(enabled=False) if the loss is not scaled"
            )

    def unscale(
        self, lookups: Sequence[Lookup], agree: Callable[[Tensor], object] | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """A step's `scales` and `skip`. `agree` makes `skip` the greatest of all ranks'."""
        if self.scaler is None or not self.scaler.is_enabled():
            return None, None
        largest = lookups[0].grad.new_zeros(1, dtype=torch.float32)
        for lookup in lookups:
            if lookup.grad.numel():
                least, most = lookup.grad.detach().aminmax()
                largest = largest + most.maximum(-least).float() * len(lookup.batch.indices)
        # No row's sum is larger than that.
        skip = largest.isfinite().logical_not().float()
        if agree is not None:
            agree(skip)
        scale = self.scaler.scale(torch.ones_like(skip))
        torch_private.report_to_scaler(self.scaler, self, skip.reshape(()))
        return scale.double().reciprocal().float(), skip
