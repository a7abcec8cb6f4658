"""Trains a DLRM on several ranks, with pipelines that overlap more and more of a step."""

from tbegen.benchmark.pipeline.config import Config
from tbegen.benchmark.pipeline.measure import run

__all__ = ["Config", "run"]
