"""A compiler for table-batched embedding kernels with fused optimizers written in PyTorch."""

from tbegen.errors import TbegenError
from tbegen.spec import Optimizer, PerElement, PerRow, Row, Signature, Table

__all__ = ["Optimizer", "PerElement", "PerRow", "Row", "Signature", "Table", "TbegenError"]
