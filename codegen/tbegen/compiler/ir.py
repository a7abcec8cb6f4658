"""The row IR: expressions over one row, each typed by how often its value changes.

Every value is a real number. A truth value is 1 or 0.
"""

import enum
import hashlib
from collections.abc import Callable, Iterable, Mapping

import attrs

REDUCTIONS = ("sum", "amax", "amin")
MAX_OPERATIONS = 10_000
"""Both of those that an update runs, and of those that it compiles to."""


class Scope(enum.IntEnum):
    CONSTANT = 0
    CALL = 1  # depends on hyperparameters and the step alone
    ROW = 2
    ELEMENT = 3


@attrs.frozen(eq=False, repr=False)
class Node:
    """A leaf ("constant", "hyperparameter", "step", "dim", "field") or an operation."""

    op: str
    scope: Scope
    args: tuple["Node", ...] = ()
    label: str = ""
    """A leaf's name, or a constant's repr."""


class Graph:
    """Makes nodes. Equal expressions are one object, which removes common subexpressions."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[object, ...], Node] = {}

    def leaf(self, op: str, scope: Scope, label: str = "") -> Node:
        return self._nodes.setdefault((op, label), Node(op, scope, label=label))

    def constant(self, value: float) -> Node:
        return self.leaf("constant", Scope.CONSTANT, repr(float(value)))

    def __call__(self, op: str, *operands: Node | float) -> Node:
        args = tuple(x if isinstance(x, Node) else self.constant(x) for x in operands)
        if op in ("mul", "div") and args[1] is self.constant(1):
            return args[0]
        if op == "mul" and args[0] is self.constant(1):
            return args[1]
        scope = Scope.ROW if op in REDUCTIONS else max(Scope.CALL, *(arg.scope for arg in args))
        return self._nodes.setdefault((op, args), Node(op, scope, args))


def ordered(roots: Iterable[Node], expand: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The roots and all that they need, operands first. Whatever is left out is dead."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        node = stack[-1]
        waiting = [arg for arg in node.args if arg not in done] if expand(node) else []
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


@attrs.frozen
class Program:
    """A traced update: the new value of the weight and of each state that it changes."""

    results: Mapping[str, Node]

    def nodes(self) -> list[Node]:
        return ordered(self.results.values())

    def fields(self) -> set[str]:
        """The names of the row's fields that are read or written."""
        return {node.label for node in self.nodes() if node.op == "field"} | set(self.results)

    def is_too_large(self) -> bool:
        """Each pass over the row recomputes the element values that it needs: they count again."""
        nodes = self.nodes()
        size = sum(node.scope < Scope.ELEMENT for node in nodes if node.args)
        for roots in (self.results.values(), *(n.args for n in nodes if n.op in REDUCTIONS)):
            needed = ordered(roots, lambda node: node.scope is Scope.ELEMENT)
            size += sum(node.scope is Scope.ELEMENT for node in needed if node.args)
            if size > MAX_OPERATIONS:
                return True
        return False

    def digest(self) -> str:
        number = {node: index for index, node in enumerate(self.nodes())}
        steps = [(node.op, node.label, [number[arg] for arg in node.args]) for node in number]
        results = [(name, number[node]) for name, node in self.results.items()]
        return hashlib.sha256(repr((steps, results)).encode()).hexdigest()[:16]
