"""Orders the traced programs into named statements, ready to print for any target.

What depends only on hyperparameters and the step is hoisted into `Scalars`. Each reduction is one
pass over the row and the stores are a last one. A pass recomputes the element values that it
needs, so nothing as wide as a row is kept between passes.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping

import attrs
import torch

from tbegen.compiler.ir import REDUCTIONS, Node, Program, Scope, ordered

_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}
_ATOM = 3
_LONGEST_INLINE = 48


@attrs.frozen
class Statement:
    name: str
    value: str
    reduction: str = ""
    """If set, `name` is this reduction of `value`, which `body` prepares for each element."""
    body: tuple["Statement", ...] = ()


@attrs.frozen
class Block:
    """Statements, and then the values that they were for."""

    statements: tuple[Statement, ...]
    results: Mapping[str, str]


@attrs.frozen
class Formula:
    """The update for the widths that share it."""

    dims: tuple[int, ...]
    per_row: Block
    per_element: Block


@attrs.frozen
class Schedule:
    scalars: Block
    formulas: tuple[Formula, ...]


def identifier(name: str) -> str:
    """A spelling of any Python name that is safe after a prefix; no two names share one."""
    if re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        return name
    return "0" + re.sub(r"[^A-Za-z0-9]", lambda found: f"_{ord(found[0]):x}_", name)


def schedule(programs: Mapping[int, Program]) -> Schedule:
    widths: dict[str, list[int]] = {}
    for dim, program in programs.items():
        widths.setdefault(program.digest(), []).append(dim)
    hoisted: dict[Node, str] = {}
    formulas = tuple(_formula(tuple(dims), programs[dims[0]], hoisted) for dims in widths.values())
    writer = _Writer({}, Scope.CALL, list(hoisted), {})
    return Schedule(writer.block({name: node for node, name in hoisted.items()}), formulas)


def _formula(dims: tuple[int, ...], program: Program, hoisted: dict[Node, str]) -> Formula:
    nodes = ordered(program.results.values(), lambda node: node.scope > Scope.CALL)
    for node in nodes:
        if node.scope is Scope.CALL:
            hoisted.setdefault(node, _leaf(node) if not node.args else f"hoisted{len(hoisted)}")
    known = {node: f"scalars.{name}" for node, name in hoisted.items()}
    names = {
        node: "updated_weight" if name == "weight" else f"new_{identifier(name)}"
        for name, node in program.results.items()
    }
    rows = _Writer(known, Scope.ROW, program.results.values(), names)
    # Everything per row is computed before the last pass stores anything.
    needed = [node for node in nodes if node.scope is Scope.ROW]
    statements = rows.statements(needed)
    elements = _Writer(rows.known, Scope.ELEMENT, program.results.values(), names)
    return Formula(dims, Block(statements, {}), elements.block(program.results))


class _Writer:
    """Writes the nodes of one scope. Those used once, if short, go inside their user."""

    def __init__(
        self, known: Mapping[Node, str], scope: Scope, roots: Iterable[Node], names: dict[Node, str]
    ) -> None:
        self.known = dict(known)
        self._scope = scope
        self._names = names
        self._numbers = itertools.count()
        self._precedence: dict[Node, int] = {}
        roots = list(roots)
        users = ordered(roots, lambda node: node not in known)
        self._uses = Counter(roots)
        for user in users:
            for arg in user.args:
                # A value that a pass reads is named, so that it is computed outside the pass.
                self._uses[arg] += 1 if user.scope == arg.scope else 2

    def block(self, results: Mapping[str, Node]) -> Block:
        statements = self.statements(results.values())
        return Block(statements, {name: self._text(node) for name, node in results.items()})

    def statements(self, roots: Iterable[Node]) -> tuple[Statement, ...]:
        written = []
        for node in ordered(roots, lambda node: node.scope >= self._scope):
            if node.scope is self._scope and node not in self.known:
                statement = self._statement(node)
                written += [statement] if statement else []
        return tuple(written)

    def _statement(self, node: Node) -> Statement | None:
        if not node.args:
            self.known[node] = _leaf(node)
            return None
        if node.op in REDUCTIONS:
            body = _Writer(self.known, Scope.ELEMENT, node.args, {}).block({"": node.args[0]})
            return Statement(self._name(node), body.results[""], node.op, body.statements)
        if node.op in _INFIX:
            symbol, precedence = _INFIX[node.op]
            # Floats do not associate, so the right operand keeps its parentheses at equal rank.
            left, right = node.args
            text = f"{self._text(left, precedence)} {symbol} {self._text(right, precedence + 1)}"
        else:
            precedence = _ATOM
            text = f"math::{node.op}({', '.join(map(self._text, node.args))})"
        if self._uses[node] > 1 or node in self._names or len(text) > _LONGEST_INLINE:
            return Statement(self._name(node), text)
        self.known[node], self._precedence[node] = text, precedence
        return None

    def _name(self, node: Node) -> str:
        prefix = "x" if self._scope is Scope.ELEMENT else "r"
        self.known[node] = self._names.get(node) or f"{prefix}{next(self._numbers)}"
        return self.known[node]

    def _text(self, node: Node, precedence: int = 0) -> str:
        if node.op == "constant":
            return _literal(float(node.label), double=self._scope is Scope.CALL)
        text = self.known[node]
        return f"({text})" if self._precedence.get(node, _ATOM) < precedence else text


def _leaf(node: Node) -> str:
    if node.op == "hyperparameter":
        return f"hp_{identifier(node.label)}"
    if node.op != "field":
        return {"step": "step", "dim": "float(Row::kDim)"}[node.op]
    if node.label in ("weight", "grad"):
        return f"e.{node.label}"
    slot = f"state_{identifier(node.label)}"
    return f"e.state[{slot}]" if node.scope is Scope.ELEMENT else f"old_{identifier(node.label)}"


def _literal(value: float, double: bool) -> str:
    kind = "double" if double else "float"
    rounded = (
        value if double else torch.tensor(value, dtype=torch.float64, device="cpu").float().item()
    )
    if math.isnan(rounded):
        return f"{kind}(NAN)"
    if math.isinf(rounded):
        return f"{kind}({'-' if rounded < 0 else ''}INFINITY)"
    return repr(value if rounded else rounded) + ("" if double else "f")
