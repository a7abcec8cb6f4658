"""Turns the gradients that one `backward()` brings to a module into one optimizer step.

A backward formula changes no table; it only stashes its gradient. Every lookup takes the `anchor`
as an input, so the anchor's hook fires exactly when the tables would have received a gradient, had
they been parameters. The step then runs when that backward has succeeded.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from tbegen.engine import Lookup
from tbegen.runtime.torch_private import (
    NO_BACKWARD,
    after_backward,
    backward_id,
    version_of,
    will_run,
)

Lookups = Sequence[Lookup]


class Stamp(NamedTuple):
    """What a lookup saw, for its backward."""

    version: int
    frozen: Collection[int] = ()
    ticket: int = 0


class _PendingStep:
    """Only the running backward holds this, so a failed one takes its stashes with it."""

    def __init__(self, apply: Callable[[Lookups], None]) -> None:
        self.apply = apply
        self.lookups: list[Lookup] = []
        self.watched: list[tuple[torch.Tensor, int]] = []  # with their versions
        self.streams: set[torch.Stream] = set()  # on which the gradients are ready
        self.reached_anchor = False
        self.recomputing_thread: int | None = None

    def __call__(self) -> None:
        lookups, watched = self.lookups, self.watched
        self.lookups, self.watched, self.recomputing_thread = [], [], None
        if not (self.reached_anchor and lookups):
            return
        for tensor, version in watched:
            if version_of(tensor) != version:
                raise RuntimeError(
                    "an embedding's gradient or per_sample_weights was changed in place before the "
                    "update could read it; have hooks return a new tensor instead"
                )
        if self.streams:
            _hand_to_current_stream(lookups, self.streams)
        try:
            self.apply(lookups)
        except FloatingPointError as error:  # which comes after the step was made
            _raise_last(error)


def _raise_last(error: Exception, turns: int = 2) -> None:
    """Other modules' steps and collectives are callbacks too, some queued by callbacks."""

    def callback() -> None:
        if not turns:
            raise error
        _raise_last(error, turns - 1)

    after_backward(callback)


class Stepper:
    def __init__(self, apply: Callable[[Lookups], None], device: torch.device) -> None:
        self._apply = apply
        self._pending: dict[int, weakref.ref[_PendingStep]] = {}  # by backward
        pending = self._pending  # the hook must not hold `self`, or tables would wait for the GC

        def on_gradient(anchor: torch.Tensor) -> None:
            anchor.grad = None
            if (found := pending.get(backward_id())) and (step := found()):
                step.reached_anchor = True

        # On the tables' device, so that autograd orders the streams as it does for a parameter.
        # Not empty, because Inductor drops an op whose result is, and the update with it.
        with torch.inference_mode(False):
            self.anchor = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
        self.anchor.register_post_accumulate_grad_hook(on_gradient)

    def note_recomputation(self) -> bool:
        """Call from a lookup. One that runs inside a backward is a checkpoint's recomputation."""
        if backward_id() == NO_BACKWARD:
            return False
        self._current_step().recomputing_thread = threading.get_ident()
        return True

    def is_recomputing(self) -> bool:
        return self._current_step().recomputing_thread is not None

    def stash(self, lookup: Lookup) -> torch.Tensor:
        """Call from a backward formula. Returns the anchor's gradient."""
        self._keep(lookup)
        return torch.zeros_like(self.anchor)

    def stash_from(self, node: Any, lookup: Lookup) -> None:
        """For an eager formula whose first input is the anchor, which then needs no gradient."""
        if will_run(node.next_functions[0][0]):
            self._keep(lookup).reached_anchor = True

    def _keep(self, lookup: Lookup) -> _PendingStep:
        step = self._current_step()
        if len(self._pending) > 1:
            self._refuse_nested_backward(step)
        batch, grad = lookup.batch, lookup.grad
        step.lookups.append(lookup)
        step.watched.append((grad, version_of(grad)))
        if grad.is_cuda:
            step.streams.add(torch.accelerator.current_stream(grad.get_device()))
        if (weights := batch.per_sample_weights) is not None and not weights.is_inference():
            step.watched.append((weights, version_of(weights)))
        return step

    def _current_step(self) -> _PendingStep:
        pending, backward = self._pending, backward_id()
        if (found := pending.get(backward)) and (step := found()):
            return step
        for earlier, found in list(pending.items()):
            if found() is None:
                pending.pop(earlier, None)
        step = _PendingStep(self._apply)
        pending[backward] = weakref.ref(step)
        after_backward(step)
        return step

    def _refuse_nested_backward(self, current: _PendingStep) -> None:
        for other in filter(None, [found() for found in list(self._pending.values())]):
            if other is not current and other.recomputing_thread == threading.get_ident():
                other.recomputing_thread = None
                raise RuntimeError(
                    "reentrant checkpointing runs a backward inside a backward, which would make "
                    "several optimizer steps; pass use_reentrant=False to checkpoint"
                )


def _hand_to_current_stream(lookups: Lookups, streams: set[torch.Stream]) -> None:
    """The update runs on the stream that called backward, which the lookup may not have used."""
    stream = torch.accelerator.current_stream(lookups[0].grad.get_device())
    if not (others := streams - {stream}):
        return
    for other in others:
        stream.wait_stream(other)
    for batch, grad, *_ in lookups:
        for tensor in (grad, *batch[:3]):
            if isinstance(tensor, torch.Tensor):
                tensor.record_stream(stream)
