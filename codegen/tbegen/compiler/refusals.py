"""What to tell the author of an `update` that cannot be compiled."""

import traceback
from pathlib import Path

import attr
import torch

from tbegen.errors import TraceError

_NOT_THE_USERS = [Path(file).parent for file in (torch.__file__, attr.__file__, __file__)]

SUPPORTED = (
    "write it with arithmetic, powers, sqrt, rsqrt, exp, log, log1p, expm1, tanh, sigmoid, abs, "
    "sign, floor, clamp, minimum, maximum, lerp, addcmul, addcdiv, where, comparisons, logic, "
    "and sum, mean, amax, amin or norm with dim=-1, keepdim=True"
)
PYTHON_NUMBER = (
    "a tensor is used as a Python number or condition, but float fields, the step and the row "
    "are known only at run time; use torch functions (torch.sqrt, not math.sqrt) and torch.where "
    "instead of `if`, or branch on a bool field"
)
SELF_IS_FIXED = (
    "it assigns to self, but it is traced once and self never changes; count with row.step, and "
    "keep other values in state, as row.<name>"
)
# For mistakes that Python or torch notices first, by words of the error.
_HINTS = {
    "FrozenInstanceError": SELF_IS_FIXED,
    "'PerElement'": "state is reached as row.<name>, not through self",
    "'PerRow'": "state is reached as row.<name>, not through self",
    "has no attribute 'step'": "the step is row.step",
    "doesn't match the broadcast shape": "PerRow state is [n, 1], so reduce with dim=-1 first",
}
_USE_MASK = "act on whole rows, and choose values with torch.where(mask, a, b)"
_INSTEAD = {
    "max": "use amax(dim=-1, keepdim=True) or torch.maximum",
    "min": "use amin(dim=-1, keepdim=True) or torch.minimum",
    "any": "use mask.amax(dim=-1, keepdim=True)",
    "all": "use mask.amin(dim=-1, keepdim=True)",
    "round": "use torch.floor(x + 0.5)",
    **dict.fromkeys(("var", "std"), "build it from mean(dim=-1, keepdim=True)"),
    **dict.fromkeys(("mm", "bmm", "dot"), "use (a * b).sum(dim=-1, keepdim=True)"),
    **dict.fromkeys(("index", "index_put", "select", "slice", "masked_select"), _USE_MASK),
}


class Refusal(Exception):
    """Raised where a problem is found; `explain` adds the place in the user's code."""


def unsupported(op: str) -> Refusal:
    return Refusal(f"`{op}` is not supported; {_INSTEAD.get(op, SUPPORTED)}")


def explain(error: Exception, optimizer: object) -> TraceError:
    cause = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
    cause += "".join(f"; {hint}" for words, hint in _HINTS.items() if words in cause)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _NOT_THE_USERS)
    ]
    what = f"cannot compile {type(optimizer).__name__}.update: {cause}"
    if frames:
        return TraceError(
            f"{frames[-1].filename}:{frames[-1].lineno}: {what}\n    {frames[-1].line}"
        )
    code = getattr(type(optimizer).update, "__code__", None)  # type: ignore[attr-defined]
    return TraceError(f"{code.co_filename}:{code.co_firstlineno}: {what}" if code else what)
