"""Clocks, turns and the machine's copy bandwidth."""

import contextlib
import gc
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T")

COPY_BYTES = 2**29
"""Well beyond the caches."""


class Clock:
    """Marks moments without waiting for a GPU, so that its queue stays full as in training."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"

    def mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def milliseconds(self, start: Any, end: Any) -> float:
        if not self._on_gpu:
            return float(end - start) * 1e3
        end.synchronize()
        return float(start.elapsed_time(end))


def in_turn(contenders: Sequence[T], batches: range, per_turn: int = 1) -> Iterator[tuple[T, int]]:
    """Each contender with each batch, in the orders of a Williams design.

    The first finds the ids cold, and each finds the caches as the one before left them. So all go
    first equally often, and within a turn each follows every other equally often.
    """
    count = len(contenders)
    zigzag = [(place + 1) // 2 * (1 if place % 2 else -1) for place in range(count)]
    for turn, start in enumerate(range(0, len(batches), per_turn)):
        is_mirrored = count % 2 and turn // count % 2
        for offset in zigzag:
            contender = contenders[(turn + (-offset if is_mirrored else offset)) % count]
            for batch in batches[start : start + per_turn]:
                yield contender, batch


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """A garbage collection would be charged to whichever contender it interrupts."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second by a large `copy_`."""
    return 2 * _copy_rate(torch.ones(COPY_BYTES // 4, device=device), device)


def link_bandwidth(device: torch.device) -> float:
    """Bytes that reach a GPU in a second from pinned host memory."""
    return _copy_rate(torch.ones(COPY_BYTES // 4).pin_memory(), device)


def _copy_rate(source: torch.Tensor, device: torch.device) -> float:
    clock = Clock(device)
    target = torch.zeros_like(source, device=device)
    marks = [clock.mark()]
    for _ in range(9):
        target.copy_(source, non_blocking=True)
        marks.append(clock.mark())
    return 1e3 * source.nbytes / statistics.median(map(clock.milliseconds, marks, marks[1:]))
