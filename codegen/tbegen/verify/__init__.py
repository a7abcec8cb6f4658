"""Check a signature's generated kernels against the float64 reference."""

from tbegen.verify.report import Finding, Report
from tbegen.verify.targets import BACKENDS, verify

__all__ = ["BACKENDS", "Finding", "Report", "verify"]
