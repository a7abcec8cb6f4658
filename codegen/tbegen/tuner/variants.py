"""Which constants are tried, and which of them share a library."""

import itertools
from collections.abc import Collection, Iterable, Sequence

import attrs

from tbegen.toolchain.tuning import VALUES, Constants, defaults

# Rows in flight need registers, so only pairs that suit each other are tried. With the two
# baselines they make 16 libraries, which 16 cores build at once.
_LOOKUP_REGISTERS = {2: (32, 40, 48, 64), 4: (40, 48, 64, 80, 96), 8: (64, 96, 128)}
_UPDATE_REGISTERS = {2: (32, 40, 48, 64, 80), 4: (40, 48, 64, 80, 96, 128), 8: (64, 80, 96, 128)}


@attrs.frozen
class Knob:
    """Constants that are chosen together, by the time of one phase of a step."""

    phase: str
    names: tuple[str, ...]
    values: tuple[tuple[int, ...], ...] = attrs.field(converter=tuple[tuple[int, ...], ...])

    def part_of(self, variant: Constants) -> Constants:
        return {name: variant[name] for name in self.names if name in variant}


def knobs_for(target: str, phases: Collection[str]) -> list[Knob]:
    def every_value(phase: str, *names: str) -> Knob:
        return Knob(phase, names, itertools.product(*(VALUES[target][name] for name in names)))

    if target == "cpu":
        knobs = [
            every_value("lookup", "kLookupPrefetchLevel", "kLookupPrefetchLines"),
            every_value("update", "kUpdatePrefetchLevel", "kUpdatePrefetchLines"),
        ]
    else:
        knobs = [
            Knob("lookup", ("kLookupRows", "kLookupRegisters"), _pairs(_LOOKUP_REGISTERS)),
            every_value("lookup", "kIdsForWarp"),
            Knob("update", ("kUpdateRows", "kUpdateRegisters"), _pairs(_UPDATE_REGISTERS)),
        ]
    return [knob for knob in knobs if knob.phase in phases]


def variants_for(target: str, knobs: Sequence[Knob]) -> list[Constants]:
    """Each turns one knob of each phase, since the phases are timed apart."""
    default = defaults(target)
    trials: dict[str, list[Constants]] = {}
    for knob in knobs:
        settings = (dict(zip(knob.names, values, strict=True)) for values in knob.values)
        trials.setdefault(knob.phase, []).extend(
            setting for setting in settings if setting != knob.part_of(default)
        )
    return [joined(filter(None, each)) for each in itertools.zip_longest(*trials.values())]


def joined(parts: Iterable[Constants]) -> Constants:
    return {name: value for part in parts for name, value in part.items()}


def _pairs(registers: dict[int, tuple[int, ...]]) -> list[tuple[int, ...]]:
    return [(rows, cap) for rows, caps in registers.items() for cap in caps]
