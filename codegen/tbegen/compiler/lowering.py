"""Each elementwise ATen op and row reduction that `update` may use, in terms of the IR.

A rule takes the graph and the op's arguments. In-place and `out=` forms share their op's rule.
"""

import math
from collections.abc import Callable
from typing import Any

from tbegen.compiler.ir import Graph, Node, Scope
from tbegen.compiler.refusals import Refusal

Value = Node | float
Rule = Callable[..., Value]


def _direct(op: str) -> Rule:
    return lambda g, *args: g(op, *args)


def _swapped(op: str) -> Rule:
    return lambda g, a, b: g(op, b, a)


def _filled(value: float) -> Rule:
    return lambda g, *_, **__: value


def truth(g: Graph, x: Value) -> Node:
    is_truth = isinstance(x, Node) and x.op in ("less", "less_equal", "equal", "not_equal")
    return x if is_truth and isinstance(x, Node) else g("not_equal", x, 0)


def truncate(g: Graph, x: Value) -> Node:
    return g("where", g("less", x, 0), _ceil(g, x), g("floor", x))


def _ceil(g: Graph, x: Value) -> Node:
    return g("neg", g("floor", g("neg", x)))


def _sign(g: Graph, x: Value) -> Node:
    return g("sub", g("less", 0, x), g("less", x, 0))


def _remainder(g: Graph, a: Value, b: Value) -> Node:
    rest = g("fmod", a, b)
    return g("where", g("less", g("mul", _sign(g, rest), b), 0), g("add", rest, b), rest)


def _divide(g: Graph, a: Value, b: Value, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        whole = g("div", g("sub", a, _remainder(g, a, b)), b)
        return g("floor", g("add", whole, 0.5))
    return truncate(g, g("div", a, b)) if rounding_mode == "trunc" else g("div", a, b)


def _power(g: Graph, base: Value, exponent: Value) -> Value:
    if isinstance(exponent, Node):
        if exponent.op != "constant":
            return g("pow", base, exponent)
        exponent = float(exponent.label)
    if exponent in (-0.5, -1, -2):
        return g("div", 1, _power(g, base, -exponent))
    if exponent in (1, 2, 3, 4):
        return g("mul", _power(g, base, exponent - 1), base)
    if exponent == 0:
        return 1
    return g("sqrt", base) if exponent == 0.5 else g("pow", base, exponent)


def _clamp(g: Graph, x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else g("maximum", x, min)
    return x if max is None else g("minimum", x, max)


def _lerp(g: Graph, start: Value, end: Value, weight: Value) -> Node:
    # Measured from the nearer end, as in torch, so that both ends are exact.
    near_start = g("less", g("abs", weight), 0.5)
    share = g("where", near_start, weight, g("sub", weight, 1))
    return g("add", g("where", near_start, start, end), g("mul", share, g("sub", end, start)))


def _and(g: Graph, a: Value, b: Value) -> Node:
    return g("mul", truth(g, a), truth(g, b))


def _or(g: Graph, a: Value, b: Value) -> Node:
    return g("add", truth(g, a), truth(g, b))


def _xor(g: Graph, a: Value, b: Value) -> Node:
    return g("not_equal", truth(g, a), truth(g, b))


_LOGIC: dict[str, Rule] = {
    "and": _and,
    "or": _or,
    "xor": _xor,
    "not": lambda g, x: g("equal", x, 0),
}
_PRIMITIVES = (
    *("mul", "neg", "abs", "floor", "fmod", "minimum", "maximum", "where"),
    *("sqrt", "exp", "log", "log1p", "expm1", "tanh"),
)
_COPIES = (
    *("clone", "_to_copy", "lift_fresh"),
    *("alias", "detach", "expand", "view", "_unsafe_view", "unsqueeze"),
)

ELEMENTWISE: dict[str, Rule] = {
    **{op: _direct(op) for op in _PRIMITIVES},
    **{op: lambda g, x, *_, **__: x for op in _COPIES},
    **{f"{kind}_{op}": rule for kind in ("logical", "bitwise") for op, rule in _LOGIC.items()},
    **{op: _filled(0) for op in ("zero", "zeros", "zeros_like", "new_zeros")},
    **{op: _filled(0) for op in ("empty", "empty_like", "new_empty")},
    **{op: _filled(1) for op in ("ones", "ones_like", "new_ones")},
    **{op: lambda g, _, value, *__, **___: value for op in ("copy", "fill", "full", "full_like")},
    "new_full": lambda g, x, size, value, **_: value,
    "scalar_tensor": lambda g, value, **_: value,
    "masked_fill": lambda g, x, mask, value: g("where", mask, value, x),
    "add": lambda g, a, b, alpha=1: g("add", a, g("mul", alpha, b)),
    "sub": lambda g, a, b, alpha=1: g("sub", a, g("mul", alpha, b)),
    "rsub": lambda g, a, b, alpha=1: g("sub", b, g("mul", alpha, a)),
    "div": _divide,
    "floor_divide": lambda g, a, b: _divide(g, a, b, "floor"),
    "remainder": _remainder,
    "reciprocal": lambda g, x: g("div", 1, x),
    "pow": _power,
    "rsqrt": lambda g, x: _power(g, x, -0.5),
    "sigmoid": lambda g, x: g("div", 1, g("add", 1, g("exp", g("neg", x)))),
    "sign": _sign,
    "sgn": _sign,
    "ceil": _ceil,
    "trunc": truncate,
    "relu": lambda g, x: g("maximum", x, 0),
    "clamp": _clamp,
    "clamp_min": _direct("maximum"),
    "clamp_max": _direct("minimum"),
    "lerp": _lerp,
    "addcmul": lambda g, x, a, b, value=1: g("add", x, g("mul", g("mul", value, a), b)),
    "addcdiv": lambda g, x, a, b, value=1: g("add", x, g("div", g("mul", value, a), b)),
    "lt": _direct("less"),
    "le": _direct("less_equal"),
    "gt": _swapped("less"),
    "ge": _swapped("less_equal"),
    "eq": _direct("equal"),
    "ne": _direct("not_equal"),
    "isnan": lambda g, x: g("not_equal", x, x),
    "isinf": lambda g, x: g("equal", g("abs", x), math.inf),
}


def lower_reduction(
    g: Graph, name: str, x: Node, spans_row: bool, arguments: dict[str, Any]
) -> Value:
    """`spans_row` is false for a `[n, 1]` operand, which has one number to reduce."""

    def reduce(op: str, value: Value) -> Value:
        return g(op, value) if spans_row else value

    if name == "mean":
        return g("div", g("sum", x), g.leaf("dim", Scope.ROW)) if spans_row else x
    if name != "linalg_vector_norm":
        return reduce(name, x)
    order = arguments.get("ord", 2)
    if isinstance(order, Node):
        raise Refusal("a norm's order is fixed when compiled; use a number or an int field")
    if order in (math.inf, -math.inf):
        return reduce("amax" if order > 0 else "amin", g("abs", x))
    if order == 0:
        return reduce("sum", truth(g, x))
    total = reduce("sum", _power(g, x if order == 2 else g("abs", x), order))
    return _power(g, total, 1 / order)


ROW_REDUCTIONS = ("sum", "mean", "amax", "amin", "linalg_vector_norm")
