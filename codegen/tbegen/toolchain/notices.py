"""Lines for the `tbegen` logger, at the level that Python shows unless it is told otherwise."""

import functools
import logging


@functools.cache
def warn_once(text: str) -> None:
    logging.getLogger("tbegen").warning("tbegen: %s", text)
