"""Explains the system loader's failures that building again would not cure."""

import re
import shlex
from pathlib import Path

_OLD_RUNTIME = re.compile(r"libstdc\+\+\S*: version \S+ not found \(required by (.+)\)")


def cxx_runtime_remedy(error: BaseException) -> str | None:
    """A process has one libstdc++, and Python or torch has chosen it before any of ours loads."""
    if not (found := _OLD_RUNTIME.search(str(error))):
        return None
    needing = Path(found[1])
    beside = needing.with_name("libstdc++.so.6")
    setting = (
        f"={shlex.quote(str(beside))}" if beside.exists() else " naming the one it was built with"
    )
    return (
        f"{needing.name} needs a newer libstdc++ than this process has loaded, so start Python "
        f"with LD_PRELOAD{setting}, or take it and Python from the same distribution"
    )
