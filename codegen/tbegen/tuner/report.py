"""An outcome as a table of gains, and as a benchmark's measurements."""

import math
import statistics
from collections.abc import Iterator

from tbegen.benchmark.display import print_table
from tbegen.benchmark.results import Measurement
from tbegen.toolchain.tuning import Constants, spelled
from tbegen.tuner.search import Outcome
from tbegen.tuner.variants import joined

_LOUD = 0.05


def show(outcome: Outcome) -> None:
    rows, noises = [], []
    for number, heat in enumerate(outcome.heats):
        for phase in dict.fromkeys(knob.phase for knob in outcome.knobs):
            for variant in heat.variants:
                if part := _part(outcome, variant, phase):
                    verdict = heat.verdict(variant, phase)
                    gain, noise = math.expm1(verdict.gain), math.expm1(verdict.noise)
                    noises.append(noise)
                    word = "slows a case" if verdict.gain > verdict.noise else ""
                    cells = [f"{gain:+.1%}", f"{noise:.1%}", "wins" if verdict.wins else word]
                    rows.append([f"{phase}, again" if number else phase, spelled(part), *cells])
    print_table(["phase", "constants", "speed", "noise", ""], rows, labels=2)
    if (usual := statistics.median(noises)) > _LOUD:
        print(f"Noise hides gains below {usual:.0%}; tune on an idle machine, or raise --rounds")


def measurements(outcome: Outcome) -> Iterator[Measurement]:
    for number, heat in enumerate(outcome.heats):
        for (case, phase), (default, twin, *others) in heat.times.items():
            case += ", again" if number else ""
            yield Measurement(case, "default", phase, default)
            yield Measurement(case, "default, rebuilt", phase, twin)
            for variant, times in zip(heat.variants, others, strict=True):
                if part := _part(outcome, variant, phase):
                    yield Measurement(case, spelled(part), phase, times)


def _part(outcome: Outcome, variant: Constants, phase: str) -> Constants:
    return joined(knob.part_of(variant) for knob in outcome.knobs if knob.phase == phase)
