"""Chooses the fp8 format whose range suits a table, since an fp8 row has no scale of its own."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from tbegen.spec.row_format import MAX_EXPONENT_BIAS, RowFormat, row_format

_ENOUGH = 0.99
"""The share of the rows that a format must keep to its full precision."""
_LEAST_EXPONENT, _EXPONENTS = -149, 277  # of float32


def choose(chunks: Iterable[Tensor]) -> RowFormat:
    """A row's size is its largest number's. Unless all formats saturate, the chosen does not."""
    largest, counts = 0.0, torch.zeros(_EXPONENTS, dtype=torch.int64, device="cpu")
    for values in chunks:
        sizes = values.abs().amax(1)
        largest = max(largest, float(sizes.max()))
        exponents = sizes[sizes > 0].frexp().exponent - 1
        counts += (exponents - _LEAST_EXPONENT).bincount(minlength=_EXPONENTS).cpu()

    def suits(candidate: RowFormat, subnormal_exponents: int) -> bool:
        least = 1 - candidate.exponent_bias - subnormal_exponents
        kept = int(counts[least - _LEAST_EXPONENT :].sum())
        return largest <= largest_of(candidate) and kept >= _ENOUGH * int(counts.sum())

    # Each format is compiled apart, and libraries that were built beforehand have this one.
    if suits(usual := row_format("fp8"), 0):
        return usual
    e4, e5, e6 = (_finest(bits, largest) for bits in (4, 5, 6))
    # The first subnormal numbers of e4 are as precise as the normal ones of e5.
    if not suits(e4, 1) and suits(e5, 0):
        return e5
    return next((each for each in (e4, e5) if largest <= largest_of(each)), e6)


def largest_of(row_format: RowFormat) -> float:
    bits = row_format.exponent_bits
    return math.ldexp(2 - 2.0 ** (bits - 7), 2**bits - 2 - row_format.exponent_bias)


def _finest(bits: int, largest: float) -> RowFormat:
    """The highest bias that does not saturate, or else the lowest."""
    formats = [row_format(f"fp8_e{bits}b{bias}") for bias in range(MAX_EXPONENT_BIAS, -1, -1)]
    return next((each for each in formats if largest <= largest_of(each)), formats[-1])
