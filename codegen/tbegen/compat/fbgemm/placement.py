"""Where FBGEMM's arguments say that the tables live."""

import torch

from tbegen.errors import SpecError
from tbegen.runtime import target_for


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
