"""A compiler for table-batched embedding kernels with fused optimizers written in PyTorch."""

from tbegen import optim
from tbegen.errors import TbegenError
from tbegen.nn import (
    CombinedOptimizer,
    Embedding,
    EmbeddingBag,
    QuantizedEmbedding,
    SparseOptimizer,
    TableBatchedEmbedding,
    clip_grad_norm_,
    convert,
    split_parameters,
)
from tbegen.spec import Optimizer, PerElement, PerRow, Row, Signature, Table
from tbegen.toolchain import load

__all__ = [
    "CombinedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "Optimizer",
    "PerElement",
    "PerRow",
    "QuantizedEmbedding",
    "Row",
    "Signature",
    "SparseOptimizer",
    "Table",
    "TableBatchedEmbedding",
    "TbegenError",
    "clip_grad_norm_",
    "convert",
    "load",
    "optim",
    "split_parameters",
]
