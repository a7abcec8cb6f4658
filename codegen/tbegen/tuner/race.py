"""Times several libraries on one set of tables, in interleaved rounds."""

import copy
import itertools
import random
from collections.abc import Callable, Sequence

import torch

from tbegen.benchmark import timing
from tbegen.toolchain.library import Library, preferring
from tbegen.tuner.workload import DISTRIBUTIONS, Module, Workload

Times = dict[tuple[str, str], list[list[float]]]
"""By case and phase: for each library, its milliseconds in each round."""

# Steps take them in turn, so that none finds the rows of the one before in a cache.
_BATCHES = 16
_WARM_UP_ROUNDS = 2
# Reading this much takes a GPU a millisecond or more, and the host a fraction of that to enqueue.
_BALLAST_BYTES, _BALLAST_READS = 1 << 30, 4


def race(
    workload: Workload,
    libraries: Sequence[Library],
    phases: Sequence[str],
    rounds: int,
    advance: Callable[[], None],
) -> Times:
    """`advance` is called after each of a distribution's `rounds`."""
    original, offsets = workload.module(), workload.offsets()
    count = int(offsets[-1])
    stepper = _Stepper(offsets, workload.gradient(count) if "update" in phases else None)
    modules = [copy.copy(original) for _ in libraries]  # which share their tables
    for module, library in zip(modules, libraries, strict=True):
        with preferring(library):
            stepper.step(module, workload.ids("uniform", count))

    times: Times = {}
    order, shuffle = list(range(len(modules))), random.Random(0).shuffle
    for distribution in DISTRIBUTIONS:
        case = f"{workload} {distribution}"
        times |= {(case, phase): [[] for _ in modules] for phase in phases}
        batches = itertools.cycle([workload.ids(distribution, count) for _ in range(_BATCHES)])
        for round_ in range(-_WARM_UP_ROUNDS, rounds):
            shuffle(order)
            with timing.no_collections():
                steps = {index: stepper.step(modules[index], next(batches)) for index in order}
            if round_ >= 0:
                for index, phase in itertools.product(order, phases):
                    times[case, phase][index].append(steps[index][phase])
                advance()
    for module in modules:
        module.flush()
    return times


class _Stepper:
    def __init__(self, offsets: torch.Tensor, gradient: torch.Tensor | None) -> None:
        self._offsets, self._gradient = offsets, gradient
        self._clock = timing.Clock(offsets.device)
        self._ballast = None
        if offsets.is_cuda:
            self._ballast = torch.zeros(_BALLAST_BYTES // 4, device=offsets.device)

    def step(self, module: Module, ids: torch.Tensor) -> dict[str, float]:
        """Each phase's milliseconds."""
        with torch.set_grad_enabled(self._gradient is not None):
            start = self._start()
            output = module(ids, self._offsets)
            times = {"lookup": self._clock.milliseconds(start, self._clock.mark())}
        if self._gradient is not None:
            start = self._start()
            output.backward(self._gradient)
            times["update"] = self._clock.milliseconds(start, self._clock.mark())
        return times

    def _start(self) -> object:
        """A GPU first finishes its other streams, then works while the host enqueues the phase."""
        if self._ballast is not None:
            torch.cuda.synchronize()
            for _ in range(_BALLAST_READS):
                self._ballast.sum()
        return self._clock.mark()
