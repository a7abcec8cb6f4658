"""The layout of a module's `state_dict`, and whether a checkpoint fits it."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from tbegen.spec.engine import Storage

VERSION = 1


def entries(storage: Storage) -> dict[str, torch.Tensor]:
    """The live tensors under their keys."""
    found = {}
    for table, weight, states in zip(storage.tables, storage.weights, storage.states, strict=True):
        found[f"tables.{table.name}.weight"] = weight
        found |= {f"tables.{table.name}.state.{name}": state for name, state in states.items()}
    version = torch.full_like(storage.step, VERSION)
    return {**found, "step": storage.step, "seed": storage.seed, "version": version}


def mismatches(
    ours: Mapping[str, torch.Tensor], given: Mapping[str, Any], prefix: str, assign: bool
) -> list[str]:
    """Why the given entries cannot be loaded. Missing and unexpected keys are not judged here."""
    version = given.get("version")
    if isinstance(version, torch.Tensor) and version.numel() == 1 and version.item() != VERSION:
        return [
            f"{prefix}version is {version.item()}, and this tbegen reads checkpoints of version "
            f"{VERSION}; upgrade tbegen"
        ]
    problems = []
    for key in (key for key in ours if key in given):
        value, own = given[key], ours[key]
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            problem = f"is a {type(value).__name__} in the checkpoint; it must be a dense tensor"
        elif value.shape != own.shape:
            problem = (
                f"has shape {list(value.shape)} in the checkpoint and {list(own.shape)} in the "
                "module; build the module with the tables that were saved"
            )
        elif value.dtype != own.dtype:
            problem = (
                f"has dtype {value.dtype} in the checkpoint and {own.dtype} in the module; build "
                "the module with the saved dtype, and cast it after loading"
            )
        elif not assign and value.is_meta != own.is_meta:
            problem = "is on the meta device on one side only; pass assign=True, or use to_empty()"
        else:
            continue
        problems.append(f"{prefix}{key} {problem}")
    return problems


def caller_is_strict() -> bool:
    """The `strict` of the running `load_state_dict`, which torch does not pass to submodules.

    It decides whether a checkpoint with missing keys is loaded in part or not at all.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return bool(frame and frame.f_locals["strict"])
