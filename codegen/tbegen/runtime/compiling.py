"""What tracing leaves to Python. This imports torch's compiler, so `import tbegen` must not."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import torch

from tbegen.runtime import traced

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")


def uncompiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, with its types."""
    return cast(_Function, torch.compiler.disable(function))


@uncompiled
def call_uncompiled(function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    return function(*args, **kwargs)


# So that a strict export runs this, and does not trace it.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def share_with_program(handle: int) -> bool:
    """From now on, no update of the module's tables is pending outside a backward."""
    fused = traced.fused_of(handle)
    if fused.group.signature.enable_async_update or fused.group.has_own_rows:
        with ThreadPoolExecutor(1) as untraced:  # on this thread, the op would only be recorded
            untraced.submit(fused.share_with_program).result()
    return True
