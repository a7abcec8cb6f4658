"""A compiler for table-batched embedding kernels with fused optimizers written in PyTorch."""

from tbegen import optim
from tbegen.errors import TbegenError
from tbegen.nn import QuantizedEmbedding, SparseOptimizer, TableBatchedEmbedding, clip_grad_norm_
from tbegen.spec import Optimizer, PerElement, PerRow, Row, Signature, Table
from tbegen.toolchain import load

__all__ = [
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
    "load",
    "optim",
]
