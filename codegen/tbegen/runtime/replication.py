"""Keeps tables that update inside backward from being trained as replicas, which would drift."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from tbegen.errors import TrainingError
from tbegen.runtime import torch_private

# For each watched wrapper whose forward is running, its number of replicas. DataParallel's
# replicas run on other threads, so this is not thread-local.
_running: list[int] = []
_HAS_DISTRIBUTED = dist.is_available()


def watch(wrapper: torch.nn.Module, replicas: Callable[[Any], int]) -> None:
    """For a wrapper that leaves no other sign of its forward."""
    wrapper.register_forward_pre_hook(functools.partial(_enter, replicas), prepend=True)
    wrapper.register_forward_hook(_leave, always_call=True)


def _enter(replicas: Callable[[Any], int], wrapper: torch.nn.Module, _: Any) -> None:
    _running.append(replicas(wrapper))


def _leave(*_: Any) -> None:
    _running.pop()


def is_replicated() -> bool:
    """Whether a wrapper other than FSDP2 is running several replicas. Dynamo can trace this."""
    if _running and max(_running) > 1:
        return True
    return _HAS_DISTRIBUTED and dist.is_initialized() and torch_private.running_ddp_ranks() > 1


def refuse_replication(was_traced_as_replica: bool = False) -> None:
    """Call from a training lookup."""
    if not (_running or (_HAS_DISTRIBUTED and dist.is_initialized())):
        return
    if was_traced_as_replica or is_replicated() or torch_private.running_fsdp2_ranks() > 1:
        torch_private.abandon_forward()
        raise drift_error()


def drift_error() -> TrainingError:
    return TrainingError(
        "tables that update inside backward are in a data-parallel wrapper, where each replica "
        "would train its own copy and the copies would drift apart. Shard them with "
        "tbegen.distributed.ShardedEmbedding, or let them await an optimizer: use nn.Embedding, "
        "nn.EmbeddingBag or optimizer=None, and then\n"
        "    model = tbegen.convert(model)\n"
        "    tables, others = tbegen.split_parameters(model)\n"
        "    optimizer = tbegen.CombinedOptimizer(\n"
        "        tbegen.SparseOptimizer(tables, tbegen.optim.Adagrad()), torch.optim.AdamW(others))"
    )
