"""What the kernels must compute, in float64 PyTorch. It shares nothing with the compiler."""

from tbegen.reference.engine import ReferenceEngine
from tbegen.reference.gradient import add_gradient, gradient_norms

__all__ = ["ReferenceEngine", "add_gradient", "gradient_norms"]
