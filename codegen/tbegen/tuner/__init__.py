"""Times variants of the kernels on this machine, and stores the constants that win."""

from tbegen.tuner.search import ROUNDS, Options, Outcome, tune

__all__ = ["ROUNDS", "Options", "Outcome", "tune"]
