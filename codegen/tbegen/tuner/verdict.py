"""Whether a variant's times beat the default's by more than the noise."""

import math
import statistics
from collections.abc import Sequence

import attrs

Times = Sequence[Sequence[float]]
"""For each case, a time for each round."""

_STANDARD_ERRORS = 3
_LEAST_NOISE = 0.01
# From a median absolute deviation to the standard error of a median, for normal noise.
_MEDIAN_ERROR = 1.4826 * 1.2533


@attrs.frozen
class Verdict:
    """Gains and noise are natural logarithms of ratios of speeds, so 0.05 is about 5%."""

    gain: float
    """The mean of the cases' median gains."""
    noise: float
    slows_a_case: bool

    @property
    def wins(self) -> bool:
        return self.gain > self.noise and not self.slows_a_case


def judge(variant: Times, default: Times, twin: Times) -> Verdict:
    """`twin` is the default built again. It shows what a library's place in memory is worth."""
    gains, errors = zip(*map(_gain, variant, default), strict=True)
    biases = [bias for bias, _ in map(_gain, twin, default)]
    return Verdict(
        statistics.fmean(gains),
        _noise(math.hypot(*errors) / len(errors), statistics.fmean(biases)),
        any(-gain > noise for gain, noise in zip(gains, map(_noise, errors, biases), strict=True)),
    )


def _gain(times: Sequence[float], default: Sequence[float]) -> tuple[float, float]:
    """The median and its standard error. Comparing within a round cancels the machine's drift."""
    gains = [math.log(before / after) for before, after in zip(default, times, strict=True)]
    median = statistics.median(gains)
    deviation = statistics.median(abs(gain - median) for gain in gains)
    return median, _MEDIAN_ERROR * deviation / math.sqrt(len(gains))


def _noise(standard_error: float, bias: float) -> float:
    return max(_STANDARD_ERRORS * standard_error + abs(bias), _LEAST_NOISE)
