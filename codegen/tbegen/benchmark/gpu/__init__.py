"""Times steps, the host's share of them, graph replays and lookups on a GPU."""

from tbegen.benchmark.gpu.config import Config
from tbegen.benchmark.gpu.supervisor import run

__all__ = ["Config", "run"]
