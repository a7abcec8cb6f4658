"""Whether a candidate torch is safe to move to."""

from tbegen.benchmark.qualify.config import Config
from tbegen.benchmark.qualify.trial import qualify

__all__ = ["Config", "qualify"]
