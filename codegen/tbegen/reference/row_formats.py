"""The numbers that rows of bytes stand for, worked out bit by bit."""

import torch

from tbegen.spec.row_format import RowFormat

# Exponent bits, mantissa bits and bias.
_IEEE = {torch.float16: (5, 10, 15), torch.bfloat16: (8, 7, 127), torch.float32: (8, 23, 127)}


def decoded(data: torch.Tensor, row_format: RowFormat, dim: int) -> torch.Tensor:
    """Float64 `[rows, dim]`, from uint8 `[rows, bytes]`."""
    if row_format.kind == "affine":
        scale, bias = _ieee(_fields(data, 16, 2), torch.float16).split(1, dim=1)
        # A row's numbers are float32, so this sum is rounded once before any is used.
        exact: torch.Tensor = _fields(data[:, 4:], row_format.bits, dim) * scale + bias
        return exact.float().double()
    codes = _fields(data, row_format.bits, dim)
    if row_format.dtype is not None:
        return _ieee(codes, row_format.dtype)
    exponent_bits = row_format.exponent_bits
    return _finite(codes, exponent_bits, 7 - exponent_bits, row_format.exponent_bias)


def _fields(data: torch.Tensor, width: int, count: int) -> torch.Tensor:
    """Each row's first `count` little-endian numbers of `width` bits."""
    bit = torch.arange(count * width).view(count, width)
    digits = data.cpu()[:, bit // 8].long() >> bit % 8 & 1
    return (digits << torch.arange(width)).sum(-1)


def _finite(codes: torch.Tensor, exponent_bits: int, mantissa_bits: int, bias: int) -> torch.Tensor:
    fraction = (codes % 2**mantissa_bits).double() / 2**mantissa_bits
    exponent = codes // 2**mantissa_bits % 2**exponent_bits
    sign = 1 - 2 * (codes // 2 ** (exponent_bits + mantissa_bits))
    return torch.ldexp(sign * (fraction + (exponent > 0)), exponent.clamp(min=1).double() - bias)


def _ieee(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    values = _finite(codes, *_IEEE[dtype])
    infinity = 2.0 ** (_IEEE[dtype][2] + 1)
    values = torch.where(values.abs() > infinity, torch.nan, values)
    return torch.where(values.abs() == infinity, values * torch.inf, values)
