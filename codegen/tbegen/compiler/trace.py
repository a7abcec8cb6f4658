"""Runs an optimizer's `update` under the recorder, and returns what it computed."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from tbegen.compiler.ir import MAX_OPERATIONS, Graph, Program, Scope
from tbegen.compiler.recorder import NumberGuard, Recorder
from tbegen.compiler.refusals import SELF_IS_FIXED, Refusal, explain
from tbegen.interrupts import uninterrupted
from tbegen.spec import Optimizer, PerRow, Row
from tbegen.spec.optimizer import declaration, with_values

# Row counts to trace with. One equal to the width would hide a transposed shape.
_ROW_COUNTS = (7, 11, 13)


class _TracedRow(Row):
    """Holds only the user's names, so that none can clash with ours."""

    def __getattr__(self, name: str) -> torch.Tensor:
        raise Refusal(
            f"the row has no {name!r}; use one of {', '.join(vars(self))}, or declare it in the "
            f"class: `{name} = tbegen.PerElement()`"
        )

    def __setattr__(self, name: str, value: torch.Tensor | float) -> None:
        current = getattr(self, name)
        if name == "step":
            raise Refusal("row.step cannot be changed; to count for each row, use PerRow state")
        if not isinstance(value, torch.Tensor | int | float):
            raise Refusal(f"row.{name} is given a {type(value).__name__}; assign a tensor")
        if not isinstance(value, torch.Tensor):
            value = torch.full_like(current, value)
        elif value.dim() and value.shape[-1] > current.shape[-1]:
            raise Refusal(
                f"row.{name} is PerRow state of shape [n, 1], and is given [n, dim]; reduce the "
                "value, as in .mean(dim=-1, keepdim=True), or declare it PerElement"
            )
        elif value.shape != current.shape or not value.is_floating_point():
            value = torch.empty_like(current).copy_(value)
        vars(self)[name] = value


def trace(optimizer: Optimizer, dim: int, graph: Graph) -> Program:
    counts = [count for count in _ROW_COUNTS if count != dim][:2]
    try:
        # Ctrl-C between two of these modes would leave one on. The update may never end, though.
        with uninterrupted(second_stops=True), _plain_modes():
            first, second = (_trace_once(optimizer, rows, dim, graph) for rows in counts)
        if first != second:
            raise Refusal(
                "it gave two different formulas in two runs; do not use the number of rows "
                "(shape[0], len, numel), random numbers, Python values that it changes, or "
                "torch.tensor([...]) of float fields"
            )
        if first.is_too_large():
            raise Refusal(
                f"it compiles to more than {MAX_OPERATIONS:,} operations, since each reduction "
                "repeats those that lead to it; shorten it, or use fewer reductions"
            )
    except Exception as error:
        raise explain(error, optimizer) from None
    if not first.results:
        warnings.warn(
            f"{type(optimizer).__name__}.update changes nothing, so nothing will be trained; "
            "assign to row.weight, or change it in place",
            stacklevel=2,
        )
    return first


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    """The caller may be building a model on another device, in 16 bits, or under autocast."""
    default = torch.get_default_dtype()
    if default.itemsize < 4:
        torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            yield
    finally:
        if default.itemsize < 4:
            torch.set_default_dtype(default)


def _fields(optimizer: Optimizer) -> dict[str, object]:
    declared = declaration(type(optimizer))
    return {
        name: getattr(optimizer, name) for name in (*declared.hyperparameters, *declared.options)
    }


def _trace_once(optimizer: Optimizer, rows: int, dim: int, graph: Graph) -> Program:
    declared = declaration(type(optimizer))
    recorder = Recorder(graph, rows, dim)
    sample = 1 / rows  # differs between the two runs, so a value that leaks out is noticed

    def scalar(op: str, label: str = "") -> torch.Tensor:
        return recorder.bind(
            torch.full((), sample, dtype=torch.float64), graph.leaf(op, Scope.CALL, label)
        )

    before = {
        name: graph.leaf(
            "field",
            Scope.ROW if isinstance(declared.states.get(name), PerRow) else Scope.ELEMENT,
            name,
        )
        for name in ("weight", "grad", *declared.states)
    }
    row = _TracedRow()
    for name, node in before.items():
        shape = (rows, dim if node.scope is Scope.ELEMENT else 1)
        vars(row)[name] = recorder.bind(torch.full(shape, sample, dtype=torch.float32), node)
    vars(row)["step"] = scalar("step")
    floats = {name: scalar("hyperparameter", name) for name in declared.hyperparameters}
    traced: Any = with_values(optimizer, floats)

    fields = _fields(traced)
    scalars = {f"self.{name}": value for name, value in floats.items()} | {"row.step": row.step}
    leaves = {name: recorder.node_of(value) for name, value in scalars.items()}

    with NumberGuard(recorder), recorder:
        returned = traced.update(row)
    if any(value is not fields[name] for name, value in _fields(traced).items()):
        raise Refusal(SELF_IS_FIXED)
    for name, value in scalars.items():
        if recorder.node_of(value) is not leaves[name]:
            raise Refusal(
                f"{name} is a tensor here, and is changed in place through another name; write "
                "`x = x * y`, not `x *= y`"
            )
    if returned is not None:
        raise Refusal("it returns a value, which would be lost; assign to row.weight instead")

    results = {}
    for name in ("weight", *declared.states):
        node = recorder.node_of(vars(row)[name])
        if node.scope > before[name].scope:  # at width 1, an element fits in PerRow state
            node = graph("sum", node)
        if node is not before[name]:
            results[name] = node
    return Program(results)
