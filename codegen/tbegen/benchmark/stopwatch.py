"""The timing loop of a benchmark whose contenders take turns on the same batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tbegen.benchmark import timing
from tbegen.benchmark.groups import TimingOptions

PHASES = {"forward": (0, 1), "backward": (1, 2), "step": (0, 2)}
"""Between marks before a lookup, after it, and after its backward."""


class Stopwatch:
    def __init__(self, names: Iterable[str], options: TimingOptions, device: torch.device) -> None:
        self._options, self._clock = options, timing.Clock(device)
        self._marks: dict[str, list[list[Any]]] = {name: [] for name in names}
        self._current: list[Any] = []

    def turns(self) -> Iterator[tuple[str, int]]:
        """Each contender's name with each batch's index, those of the warm-up included."""
        batches = range(self._options.warmup + self._options.batches)
        with timing.no_collections():
            for turn in timing.in_turn(list(self._marks), batches, self._options.batches_per_turn):
                self._current = []
                self._marks[turn[0]].append(self._current)
                yield turn

    def mark(self) -> None:
        self._current.append(self._clock.mark())

    def milliseconds(self, name: str, start: int = 0, end: int = -1) -> list[float]:
        """From one mark to another, in each batch after the warm-up."""
        timed = self._marks[name][self._options.warmup :]
        return [self._clock.milliseconds(marks[start], marks[end]) for marks in timed]
