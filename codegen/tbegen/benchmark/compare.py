"""Whether one run is worse than another, beyond their noise."""

import attrs

from tbegen.benchmark import display
from tbegen.benchmark.results import Measurement, Results
from tbegen.errors import SpecError

DEFAULT_THRESHOLD = 0.1


@attrs.frozen
class Change:
    before: Measurement
    after: Measurement
    threshold: float

    @property
    def is_regression(self) -> bool:
        return self._is_worse(self.after, self.before) and not self.after.is_peer

    @property
    def verdict(self) -> str:
        if self._is_worse(self.after, self.before):
            return "REGRESSION" if self.is_regression else "worse (a peer)"
        return "better" if self._is_worse(self.before, self.after) else "same"

    def _is_worse(self, one: Measurement, other: Measurement) -> bool:
        """Even the better quartile of `one` is past the worse quartile of `other`."""
        high, low = (other, one) if one.is_rate else (one, other)
        return high.percentile(25) > low.percentile(75) * (1 + self.threshold) + one.resolution


@attrs.frozen
class Comparison:
    changes: list[Change]
    notes: list[str]

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.is_regression]

    def show(self) -> None:
        rows = [
            [
                *change.after.key,
                *(f"{display.median(m)} {m.unit}" for m in (change.before, change.after)),
                display.ratio(change.after.cost_over(change.before)),
                change.verdict,
            ]
            for change in self.changes
        ]
        headings = ["case", "contender", "metric", "before", "after", "cost", "verdict"]
        display.print_table(headings, rows, labels=3)
        for note in self.notes:
            print(note)
        print(f"{len(self.regressions)} of {len(self.changes)} measurements regressed.")


def compare(before: Results, after: Results, threshold: float = DEFAULT_THRESHOLD) -> Comparison:
    if not 0 <= threshold <= 100:
        raise SpecError(f"threshold is {threshold}; use a share such as 0.1, for 10%")
    old, new = ({each.key: each for each in run.measurements} for run in (before, after))
    changes = [Change(old[key], new[key], threshold) for key in old if key in new]
    if before.benchmark != after.benchmark or not changes:
        raise SpecError(
            f"the runs of {before.benchmark} and {after.benchmark} have no measurement in common; "
            "compare two runs of one configuration"
        )
    if all(c.after.is_peer for c in changes) and not all(m.is_peer for m in old.values()):
        raise SpecError(
            "the runs have only peers' measurements in common, so nothing could fail; compare "
            "two runs of one configuration"
        )
    notes = [
        f"Only the {which} run has {name} on {case}."
        for which, own, other in (("first", old, new), ("second", new, old))
        for case, name in dict.fromkeys(key[:2] for key in own if key not in other)
    ]
    first, second = (_circumstances(run) for run in (before, after))
    notes += [
        f"{key} differs: {first.get(key)!s:.100}, then {second.get(key)!s:.100}."
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    return Comparison(changes, notes)


def _circumstances(results: Results) -> dict[str, object]:
    sections = [*results.config.values(), *results.environment.values()]
    return {
        key: value for each in sections if isinstance(each, dict) for key, value in each.items()
    }
