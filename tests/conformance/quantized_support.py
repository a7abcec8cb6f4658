"""The three libraries that all tests of quantised tables share, and inputs for them."""

import functools

import torch

import tbegen
from tbegen.compiler import plan
from tbegen.toolchain import build

FORMATS = ("int8", "int4", "int2", "fp8", "fp16")
FIXED = {"fp8": "fp8_e4b7"}  # "fp8" would follow the values, out of the shared libraries

# Between them the widths take each size of access on a GPU, and end in each part of a vector.
PAIRS = {
    "sum": [
        *((name, dim) for name in FORMATS for dim in (1, 7, 64)),
        *[("int8", 6), ("int4", 20), ("int2", 24), ("int2", 12), ("fp8", 10), ("fp8_e5b15", 8)],
        *[("bf16", 9), ("fp32", 6), ("int4", 1030)],
    ],
    "mean": [("int8", 12), ("int4", 7), ("fp8", 16)],
    "none": [(name, 12) for name in FORMATS],
}
KEYWORDS = {
    "sum": {"pooling": "sum"},
    "mean": {"pooling": "mean", "on_bad_index": "skip"},
    "none": {"pooling": "none", "output_dtype": torch.bfloat16},
}


def signature(pooling, target):
    dims = [dim for _, dim in PAIRS[pooling]]
    keywords = {"dims": dims, "formats": PAIRS[pooling], "targets": [target]}
    return tbegen.Signature(None, **keywords, **KEYWORDS[pooling])


@functools.cache
def _build(pooling, target):
    build(plan(signature(pooling, target)))


def keywords(backend, pooling="sum"):
    """For a module with any of `PAIRS[pooling]`, which then compiles nothing of its own."""
    _build(pooling, backend.name)
    return KEYWORDS[pooling] | backend.keywords


def quantized(backend, pooling="sum", pairs=None, rows=30, padding_idx=None, **more):
    formats, dims = zip(*(pairs or PAIRS[pooling]), strict=True)
    formats = [FIXED.get(name, name) for name in formats]
    tables = [tbegen.Table(rows, dim, padding_idx=padding_idx) for dim in dims]
    weights = [torch.randn(rows, dim) for dim in dims]
    return tbegen.QuantizedEmbedding.from_float(
        tables, formats, weights, **keywords(backend, pooling), **more
    )


def batch(features, rows=30, size=5, longest=6, device="cpu", dtype=torch.int64):
    lengths = torch.randint(longest + 1, (features * size,))
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    indices = torch.randint(rows, (int(offsets[-1]),))
    return indices.to(device, dtype), offsets.to(device, dtype)
