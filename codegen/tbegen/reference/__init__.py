"""What the kernels must compute, in float64 PyTorch. It shares nothing with the compiler."""

from tbegen.reference.engine import ReferenceEngine

__all__ = ["ReferenceEngine"]
