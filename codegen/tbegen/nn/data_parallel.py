"""Prepares each data-parallel wrapper that is built around tbegen's modules.

Frameworks build wrappers where a user has no say, so this asks for no call.
"""

import functools

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from tbegen.nn.holders import TablePart
from tbegen.runtime import replication, torch_private


def watch_wrappers() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: Module, name: str, model: Module | None) -> None:
    """A wrapper's constructor takes the model as a submodule before it copies anything."""
    if name == "module" and isinstance(parent, DistributedDataParallel | DataParallel):
        if model is None or hasattr(parent, "module") or not _has_tables(model):
            return
        if isinstance(parent, DistributedDataParallel):
            _prepare_ddp(parent, model)
        else:
            replication.watch(parent, _devices)
    elif model is not None and torch_private.is_fsdp1(parent, name) and _has_tables(model):
        replication.watch(parent, torch_private.fsdp1_ranks)


def _has_tables(model: Module) -> bool:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any(kind.__module__.startswith("tbegen.") for kind in kinds)


def _devices(wrapper: DataParallel[Module]) -> int:
    return len(wrapper.device_ids)


def _ranks(ddp: DistributedDataParallel) -> int:
    return int(ddp.process_group.size())


def _prepare_ddp(ddp: DistributedDataParallel, model: Module) -> None:
    if torch_private.has_python_reducer(ddp):
        replication.watch(ddp, _ranks)
    fused = {part.weight for part in model.modules() if _is_fused(part)}
    for weight in fused:
        torch_private.exempt_from_ddp_casts(weight)
    if fused and _ranks(ddp) > 1:
        # They may be each rank's own, which a broadcast would overwrite.
        named = dict(model.named_parameters(remove_duplicate=False))
        ddp.parameters_to_ignore.update(name for name in named if named[name] in fused)
        if not any(named[name].requires_grad for name in named.keys() - ddp.parameters_to_ignore):
            raise replication.drift_error()
    torch_private.choose_reduced(ddp, functools.partial(_reduced, fused))


def _is_fused(module: Module) -> bool:
    return isinstance(module, TablePart) and module.is_fused


def _reduced(fused: set[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    kept = [parameter for parameter in parameters if parameter not in fused]
    return kept or [parameters[0].new_zeros(1, requires_grad=True)]
