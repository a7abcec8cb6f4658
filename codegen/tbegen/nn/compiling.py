"""What only traced code calls. Import it there, since it imports torch's compiler: that is slow."""

from collections.abc import Callable

import torch

from tbegen.spec.engine import Batch


@torch.compiler.disable
def uncompiled(look_up: Callable[[Batch], torch.Tensor], batch: Batch) -> torch.Tensor:
    return look_up(batch)
