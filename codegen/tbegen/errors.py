"""Errors whose message is complete: the cause, the place and the remedy."""


class TbegenError(Exception):
    """Base of the errors that the command line prints without a traceback."""


class SpecError(TbegenError, ValueError):
    """A signature, table, optimizer or YAML file is not valid."""


class TraceError(SpecError):
    """An optimizer's `update` does something that cannot be compiled."""


class BuildError(TbegenError, RuntimeError):
    """A library could not be built, found or loaded."""


class TrainingError(TbegenError, RuntimeError):
    """A module is trained in a way that would give wrong results."""
