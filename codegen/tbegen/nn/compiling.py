"""What only traced code calls. Import it there, since it imports torch's compiler: that is slow."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from tbegen.nn import traced
from tbegen.spec.engine import Batch


@torch.compiler.disable
def uncompiled(look_up: Callable[[Batch], torch.Tensor], batch: Batch) -> torch.Tensor:
    return look_up(batch)


@torch.compiler.assume_constant_result  # so that a strict export runs this, and does not trace it
def share_with_program(handle: int) -> bool:
    """From now on, no update of the module's tables is pending outside a backward."""
    fused = traced.fused_of(handle)
    if fused.engine.plan.signature.enable_async_update:
        fused.updater.is_exported = True
        with ThreadPoolExecutor(1) as untraced:  # on this thread, the op would only be recorded
            untraced.submit(fused.engine.wait).result()
    return fused.updater.is_exported
