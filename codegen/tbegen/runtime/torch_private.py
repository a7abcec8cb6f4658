"""The private names of torch that tbegen cannot do without, each with its reason."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

# Nothing public tells one running backward from another, or runs code when it has succeeded.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
NO_BACKWARD = -1
after_backward = torch.autograd.Variable._execution_engine.queue_callback
will_run = torch._C._will_engine_execute_node

# The public forms of these cost microseconds, which a small batch would feel.
increment_versions = torch._C._increment_version
under_functorch = torch._C._are_functorch_transforms_active

# Inside a `__torch_function__`, the only way to reach the op itself and get plain results.
without_subclasses: Any = torch._C.DisableTorchFunctionSubclass


def unwrapped(op: Any) -> Any:
    """A library's op without its Python wrapper, which a small batch would feel."""
    return op.default._op


def direct_apply(function: Any) -> Any:
    """`Function.apply` without its support for torch.func, which a small batch would feel."""
    return super(torch.autograd.Function, function).apply


def version_of(tensor: torch.Tensor) -> int:
    """Counts changes in place. Only autograd's own saved tensors are checked publicly."""
    return tensor._version


def report_to_scaler(scaler: torch.amp.GradScaler, key: object, found_inf: torch.Tensor) -> None:
    """A scaler learns of an overflow only from `.grad`s, and only once between its updates."""
    found = scaler._per_optimizer_states[id(key)]["found_inf_per_device"]
    found[found_inf.device] = found_inf + found.get(found_inf.device, 0)


def caller_is_strict() -> bool:
    """The `strict` of the running `load_state_dict`, which torch does not pass to submodules.

    It decides whether a checkpoint with missing keys is loaded in part or not at all.
    """
    return bool(_argument_of(torch.nn.Module.load_state_dict, "strict"))


def caller_requires_grad() -> bool | None:
    """The argument of a running `Module.requires_grad_`, of which no submodule is told."""
    if torch.compiler.is_compiling():
        return None
    wanted: bool | None = _argument_of(torch.nn.Module.requires_grad_, "requires_grad")
    return wanted


def _argument_of(function: Callable[..., Any], name: str) -> Any:
    frame = inspect.currentframe()
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame and frame.f_locals[name]


def timeout_of(group: Any, device: torch.device) -> timedelta | None:
    """A new process group does not inherit its parent's, which gloo and NCCL keep only here."""
    return getattr(getattr(group._get_backend(device), "options", None), "_timeout", None)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Any public check makes the host wait for the device."""
    torch._assert_async(condition, message)


def empty_nibbles(shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    """FBGEMM returns INT4 rows in this dtype, of which no public function makes a tensor."""
    return torch._empty_affine_quantized(shape, dtype=torch.quint4x2, device=device)


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The live dict. Reading a parameter as an attribute takes half a microsecond."""
    return module._parameters


is_exporting = torch.compiler.is_exporting
if torch.__version__ < "2.13":  # where that may answer True under torch.compile too

    def is_exporting() -> bool:
        return torch.compiler._is_exporting_flag
