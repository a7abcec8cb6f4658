"""Refuses a gradient that reaches a table from outside the module whose backward trains it.

No optimizer would apply or clear it, so it would grow, and shrink all others under clipping.
"""

import functools
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from tbegen.errors import TrainingError
from tbegen.nn.holders import TablePart


def refuse_other_uses(parts: Sequence[TablePart]) -> list[RemovableHandle]:
    """The hooks cost nothing in a step, since no lookup takes these parameters as inputs."""
    hooks = []
    for part in parts:
        weight = part.weight
        if isinstance(weight, Parameter) and not weight.is_inference():
            trains, refuse = weight.requires_grad, functools.partial(_refuse, weakref.ref(part))
            weight.requires_grad_(True)  # a frozen table takes no hook, and may be thawed
            hooks.append(weight.register_post_accumulate_grad_hook(refuse))
            weight.requires_grad_(trains)
    return hooks


def _refuse(owner: "weakref.ref[TablePart]", weight: Tensor) -> None:
    part = owner()
    if part is not None and part.weight is weight and weight.grad is not None:
        weight.grad = None
        raise TrainingError(
            f"table {part.table.name!r} trains inside backward, which cannot apply the gradient of "
            "another use of its weight, such as a tied head or a penalty. Construct its module "
            "with optimizer=None, or leave the weight out of the loss: the other parameters are "
            "tbegen.split_parameters(model)[1]"
        )
