"""Callbacks that keep no module alive, so that its tables are freed without the collector."""

import weakref
from collections.abc import Callable
from typing import ParamSpec

_Arguments = ParamSpec("_Arguments")


def weakly(method: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Does nothing once the method's object is gone."""
    weak = weakref.WeakMethod(method)

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if (alive := weak()) is not None:
            alive(*args, **kwargs)

    return call
