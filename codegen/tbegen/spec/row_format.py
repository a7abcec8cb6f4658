"""The formats in which a quantised table stores its rows. The bytes are laid out as in FBGEMM."""

import re
from typing import Literal

import attrs
import torch

from tbegen.errors import SpecError

MAX_EXPONENT_BIAS = 99
_FLOAT8 = re.compile(r"fp8_e([1-6])b(0|[1-9]\d?)")


@attrs.frozen
class RowFormat:
    name: str
    kind: Literal["affine", "float8", "float"]
    bits: int
    dtype: torch.dtype | None = None
    """Of a "float" row's numbers."""
    exponent_bits: int = 0
    exponent_bias: int = 0

    @property
    def header_bytes(self) -> int:
        """An "affine" row starts with its scale and its bias, both float16."""
        return 4 if self.kind == "affine" else 0

    def row_bytes(self, dim: int) -> int:
        return self.header_bytes + -(-dim * self.bits // 8)

    def cuda_alignment(self, dim: int) -> int:
        """The bytes that a GPU reads at once. Each row must start at a multiple of them."""
        access = min(self.header_bytes or 16, self.bits)  # more than 8 numbers crowd the registers
        while access > 1 and dim * self.bits % (8 * access):
            access //= 2
        return access


_NAMED = {
    known.name: known
    for known in (
        RowFormat("int8", "affine", 8),
        RowFormat("int4", "affine", 4),
        RowFormat("int2", "affine", 2),
        RowFormat("fp8", "float8", 8, exponent_bits=4, exponent_bias=7),
        RowFormat("fp16", "float", 16, torch.float16),
        RowFormat("bf16", "float", 16, torch.bfloat16),
        RowFormat("fp32", "float", 32, torch.float32),
    )
}


def row_format(name: object) -> RowFormat:
    if isinstance(name, str) and name in _NAMED:
        return _NAMED[name]
    if isinstance(name, str) and (found := _FLOAT8.fullmatch(name)):
        variant = RowFormat(name, "float8", 8, None, *map(int, found.groups()))
        return _NAMED["fp8"] if name == "fp8_e4b7" else variant
    raise SpecError(
        f"there is no row format {name!r}; use one of {', '.join(_NAMED)}, or a name such as "
        "fp8_e5b15 for an fp8 with 1 to 6 exponent bits and an exponent bias from 0 to 99"
    )
