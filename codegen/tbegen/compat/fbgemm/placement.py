"""Where FBGEMM's arguments say that the tables live."""

from collections.abc import Sequence
from typing import Any

import torch

from tbegen.compat.fbgemm.enums import EmbeddingLocation, member_of
from tbegen.errors import SpecError
from tbegen.runtime import target_for
from tbegen.runtime.cache_layout import Placement

_MANAGED = {
    EmbeddingLocation.MANAGED: Placement.HOST,
    EmbeddingLocation.MANAGED_CACHING: Placement.CACHED,
}


def wanted(specs: Sequence[Sequence[Any]], stays_whole: bool) -> list[Placement]:
    """Each table's, for where the CUDA kernels run."""
    if stays_whole:
        return [Placement.DEVICE] * len(specs)
    locations = (member_of(EmbeddingLocation, spec[2], "a location") for spec in specs)
    return [_MANAGED.get(location, Placement.DEVICE) for location in locations]


def default_device(use_cpu: bool, backend: str, argument: str) -> torch.device:
    if use_cpu or backend == "cuda-emulator":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SpecError(
            f"{argument} asks for CUDA, but torch sees no GPU; ask for the CPU, or pass "
            "backend='cuda-emulator'"
        )
    return torch.device("cuda", torch.cuda.current_device())


def runs_cuda_kernels(backend: str, device: torch.device) -> bool:
    """They need aligned tables, and cannot report bad input at once."""
    return target_for(backend, device) != "cpu"
