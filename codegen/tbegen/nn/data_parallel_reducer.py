"""Averages tables' gradients whenever DDP has averaged those of the other parameters.

The collectives run in DDP's own group when the backward has ended, after all of DDP's and in the
order in which the wrappers were built. So their order does not depend on what a rank's batch used.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from tbegen.errors import TrainingError
from tbegen.runtime import replication_rows, torch_private
from tbegen.runtime.weak import weakly

_serials = itertools.count()
_endings: "weakref.WeakValueDictionary[int, _Ending]" = weakref.WeakValueDictionary()


class RowReducer:
    """Stands in for DDP's reducer for `tables`. The wrapper owns it.

    `others` are the parameters that DDP reduces. So is `spare`, which no model uses: with it, DDP
    can be made to reduce on a rank whose backward reached only tables.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        tables: Sequence[Tensor],
        others: Sequence[Tensor],
        spare: Tensor | None,
    ) -> None:
        self.serial = next(_serials)
        self._ddp: Callable[[], Any] = weakref.ref(ddp)
        self._tables, self._others, self._spare = tables, others, spare
        self._is_expected = False
        self._reached: set[int] = set()  # the tables by their places, and -1 for the others
        self._skipped: set[int] = set()  # by the last backward, until the next forward
        self._nodes: dict[Tensor, Any] = {}  # which take their hooks with them if not held
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)
        # Not a forward hook, which `ddp.forward(...)` would pass by.
        _Wrapped.install(ddp, torch_private.DDP_AFTER_FORWARD, self._after_forward)
        _Wrapped.install(ddp, "join_hook", self._join_hook)

    def finish(self) -> None:
        """Call when a backward that reached the model has ended."""
        ddp = self._ddp()
        if ddp is None or not self._is_expected:
            return
        if -1 not in self._reached and not ddp.static_graph:
            if self._spare is None:
                return  # DDP awaits another backward
            torch_private.reduce_as_unused(ddp, self._spare)
        if not torch_private.has_reduced(ddp):
            return
        if not (ddp.find_unused_parameters or ddp.static_graph):
            self._skipped = set(range(len(self._tables))) - self._reached
        self._is_expected, self._reached = False, set()
        means = self._average([table.grad for table in self._tables])
        for table, mean in zip(self._tables, means, strict=True):
            table.grad = mean

    def shadow(self) -> None:
        """On a rank that has joined, match the collectives of the others' iteration."""
        if self._ddp().require_forward_param_sync and self._trains():
            self._average(None)

    def _average(self, gradients: Sequence[Tensor | None] | None) -> list[Tensor | None]:
        ddp = self._ddp()
        counts_joined = torch_private.counts_joined_ranks(ddp)
        return replication_rows.average(self._tables, gradients, ddp.process_group, counts_joined)

    def _trains(self) -> bool:
        return any(table.requires_grad for table in self._tables)

    def _after_forward(self, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return output
        self._skipped = set()
        if self._reached:
            raise TrainingError(
                "the last backward left out parameters that DistributedDataParallel waits for, so "
                "the tables' gradients were not averaged; pass find_unused_parameters=True"
            )
        if self._ddp().require_backward_grad_sync and self._trains():
            self._is_expected = True
            if len(self._nodes) < len(self._tables) + len(self._others):
                self._watch([*enumerate(self._tables), *((-1, each) for each in self._others)])
        return output

    def _watch(self, parameters: Iterable[tuple[int, Tensor]]) -> None:
        """On the nodes that DDP's reducer would hook, so that both see the same backwards."""
        hook = weakly(self._on_gradient)
        for place, parameter in parameters:
            if parameter.requires_grad and parameter not in self._nodes:
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                self._nodes[parameter] = node
                self._hooks.append(node.register_hook(functools.partial(hook, place)))

    def _on_gradient(self, place: int, *_: Any) -> None:
        if self._is_expected:
            self._reached.add(place)
            _Ending.of_running_backward().reducers.add(self)
        elif place in self._skipped:
            raise TrainingError(
                "a table got its gradient after DistributedDataParallel had averaged the others, "
                "so it would not be averaged; add the losses up and call backward() once"
            )

    def _join_hook(self, hook: JoinHook) -> JoinHook:
        if self._ddp().static_graph and not self._others:
            raise TrainingError(
                "Join cannot follow a static graph whose only parameters are tables; leave "
                "static_graph off"
            )
        return _JoinHook(hook, self)


class _Ending:
    """What runs when a backward has succeeded. Only that backward holds it."""

    def __init__(self) -> None:
        self.reducers: set[RowReducer] = set()

    @classmethod
    def of_running_backward(cls) -> "_Ending":
        backward = torch_private.backward_id()
        if (ending := _endings.get(backward)) is None:
            ending = _endings[backward] = cls()
            # Queued by a callback, it follows those that DDP queues later in this backward.
            torch_private.after_backward(functools.partial(torch_private.after_backward, ending))
        return ending

    def __call__(self) -> None:
        outer = torch_private.running_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if not following:
            for reducer in sorted(self.reducers, key=operator.attrgetter("serial")):
                reducer.finish()
            return

        # This is a reentrant checkpoint's backward, and the one around it has more gradients.
        def hand_over(_: Any) -> None:
            handle.remove()
            self.of_running_backward().reducers.update(self.reducers)

        handle = following[0].register_prehook(hand_over)


class _JoinHook(JoinHook):
    def __init__(self, first: JoinHook, reducer: RowReducer) -> None:
        self._first, self._reducer = first, reducer

    def main_hook(self) -> None:
        self._first.main_hook()
        self._reducer.shadow()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._first.post_hook(is_last_joiner)


class _Wrapped:
    """One wrapper's method, whose result goes through `then`."""

    def __init__(self, ddp: DistributedDataParallel, name: str, then: Callable[[Any], Any]) -> None:
        self._ddp, self._method, self._then = weakref.ref(ddp), getattr(type(ddp), name), then

    @classmethod
    def install(cls, ddp: DistributedDataParallel, name: str, then: Callable[[Any], Any]) -> None:
        setattr(ddp, name, cls(ddp, name, then))

    @torch_private.outside_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._then(self._method(self._ddp(), *args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the wrapper builds a reducer for all parameters, and so needs no other."""
        return functools.partial, (self._method, self._ddp())


def _remove(hooks: Iterable[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
