"""The private names of torch that tbegen cannot do without, each with its reason."""

import inspect
from collections.abc import Callable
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
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return bool(frame and frame.f_locals["strict"])


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The live dict. Reading a parameter as an attribute takes half a microsecond."""
    return module._parameters


is_exporting = torch.compiler.is_exporting
if torch.__version__ < "2.13":  # where that may answer True under torch.compile too

    def is_exporting() -> bool:
        return torch.compiler._is_exporting_flag


def is_fx_tracing() -> bool:
    """Under `symbolic_trace` or `make_fx`. The latter passes real tensors, which do not tell."""
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def jagged_like(nested: Any, values: torch.Tensor) -> torch.Tensor:
    """`values` in the sequences of `nested`. Its cached lengths spare attention a host sync."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        nested.offsets(),
        nested.lengths(),
        nested._ragged_idx,
        nested._maybe_min_seqlen,
        nested._maybe_max_seqlen,
    )


def optimizer_hooks(optimizer: torch.optim.Optimizer, method: str) -> tuple[list[Any], list[Any]]:
    """Those before and after `state_dict` or `load_state_dict`, for an override to run."""
    before, after = (getattr(optimizer, f"_optimizer_{method}_{w}_hooks") for w in ("pre", "post"))
    return list(before.values()), list(after.values())


def calling_state_initialiser() -> Callable[[torch.optim.Optimizer], None] | None:
    """The function by which a distributed checkpoint creates state, if it called the caller.

    It steps an optimizer whose `state` is false, and has no other way in.
    """
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    is_it = frame and frame.f_code.co_name == "_init_optim_state"
    return frame.f_globals.get("_init_optim_state") if frame and is_it else None
