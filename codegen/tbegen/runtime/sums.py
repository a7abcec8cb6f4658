"""What can be computed from lookups' gradients alone, with no table and no host synchronisation.

Each takes a plan without an optimizer. On CUDA, a bad batch has no gradient: its lookup reports it.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tbegen import reference
from tbegen.compiler import Plan
from tbegen.engine import Lookup
from tbegen.runtime import torch_private
from tbegen.runtime.native import call, lookup_lists, padding_rows
from tbegen.spec import Table
from tbegen.toolchain import library_for

_found: dict[int, Any] = {}


def _ops_of(plan: Plan) -> Any:
    """Found once for each plan, since the search takes as long as a small batch's sums."""
    if id(plan) not in _found:
        _found[id(plan)] = library_for(plan, sums=True).ops
        weakref.finalize(plan, _found.pop, id(plan), None)
    return _found[id(plan)]


def norms(
    plan: Plan, backend: str, tables: Sequence[Table], lookups: Sequence[Lookup], order: float
) -> Tensor:
    """float32 `[tables]`: the norm of each one's gradient. `order` is positive, or infinity."""
    if backend == "reference":
        return reference.gradient_norms(plan.signature, tables, lookups, order)
    shapes = [table.rows for table in tables], [table.dim for table in tables]
    op = _ops_of(plan)._norms
    result: Tensor = call(op, *shapes, padding_rows(tables), *lookup_lists(lookups), order)
    return result


def add_gradient(
    plan: Plan,
    backend: str,
    tables: Sequence[Table],
    lookups: Sequence[Lookup],
    targets: Sequence[Tensor],
    scales: Tensor | None = None,
) -> None:
    """Add each table's gradient, times its scale, to a contiguous target of the plan's dtype."""
    if backend == "reference":
        reference.add_gradient(plan.signature, tables, lookups, targets, scales)
        return
    torch_private.increment_versions(targets)
    op = _ops_of(plan)._add_gradient
    call(op, list(targets), padding_rows(tables), *lookup_lists(lookups), scales)
