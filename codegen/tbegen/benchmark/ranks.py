"""Runs a measurement on several ranks of this machine, which talk over loopback."""

import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tbegen.errors import SpecError, TbegenError

T = TypeVar("T")


def on_ranks(count: int, device: str, function: Callable[..., T], *args: Any) -> list[T]:
    """Each rank's `function(*args)`. Ranks share the cores equally, and have a GPU each."""
    if device == "cuda" and count > torch.cuda.device_count():
        raise SpecError(f"{count} ranks need as many GPUs, and there are fewer; use fewer ranks")
    with tempfile.TemporaryDirectory(prefix="tbegen-ranks-") as folder:
        arguments = (count, device, Path(folder), function, args)
        torch.multiprocessing.start_processes(_run, arguments, count)  # type: ignore[attr-defined, no-untyped-call]
        results = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]
    for result in results:
        if isinstance(result, TbegenError):
            raise result
    return results


def _run(
    rank: int, count: int, device: str, folder: Path, function: Callable[..., Any], args: Any
) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(count))
    torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), world_size=count, rank=rank)
    try:
        result = function(*args)
    except TbegenError as error:
        result = error
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    dist.destroy_process_group()
