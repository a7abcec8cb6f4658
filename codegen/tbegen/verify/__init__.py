"""Check a signature's generated kernels against the float64 reference."""

from tbegen.verify.report import Finding, Report
from tbegen.verify.targets import BACKENDS as BACKENDS  # for the command line
from tbegen.verify.targets import verify

__all__ = ["Finding", "Report", "verify"]
