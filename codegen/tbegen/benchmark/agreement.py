"""Whether contenders compute the same thing, without which their times cannot be compared."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from tbegen.benchmark.batches import Ids
from tbegen.benchmark.contenders import Contender
from tbegen.benchmark.results import Disagreement


class Outcome(NamedTuple):
    """A batch's lookups before and after a contender's first step."""

    name: str
    contender: Contender
    before: torch.Tensor
    after: torch.Tensor


def require_agreement(
    case: str, contenders: Mapping[str, Contender], ids: Ids, grad: torch.Tensor
) -> None:
    """Contenders must look up the same values, and one step must change those alike."""
    names = [name for name, each in contenders.items() if each.computes]
    names.sort(key=lambda name: bool(contenders[name].substitute))
    outcomes = (first_step(name, contenders[name], ids, grad) for name in names)
    if leader := next(outcomes, None):
        for outcome in outcomes:
            require_alike(case, outcome, leader)


def first_step(name: str, contender: Contender, ids: Ids, grad: torch.Tensor) -> Outcome:
    # No lookup comes first, because FBGEMM's Adam would count it as a step.
    arguments = contender.arguments(ids)
    before = contender.forward(*arguments)
    contender.backward(before, grad)
    if contender.optimizer is not None:
        contender.run_optimizer()
        contender.optimizer.zero_grad()
    with torch.no_grad():
        return Outcome(name, contender, before.detach(), contender.forward(*arguments))


def require_alike(case: str, own: Outcome, leader: Outcome) -> None:
    rounding = 1e-5 + max(torch.finfo(x.contender.weights[0].dtype).eps for x in (own, leader))
    checks = [("lookups", own.before, leader.before, 0.0)]
    if not own.contender.substitute:
        # SparseAdam adds eps before its bias correction, which moves the smallest gradients.
        change = float((leader.after - leader.before).norm())
        checks.append(("updates", own.after, leader.after, 5e-3 * change))
    for what, found, expected, slack in checks:
        error, allowed = (found - expected).norm(), rounding * expected.norm() + slack
        if not error <= allowed:
            raise Disagreement(
                f"{case}: the {what} of {own.name} and {leader.name} differ by {error:.3g} in "
                f"norm, where {allowed:.3g} is allowed, so their times cannot be compared; check "
                "the optimizer with `tbegen verify`"
            )
