"""The hardware, versions and commit that a result came from."""

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

from tbegen import resources
from tbegen.toolchain import tools

_PACKAGES = ("tbegen", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")


def describe() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    compiler = _first_line(*tools.compiler(), "--version")
    return {
        "time": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "hardware": {
            "cpu": _cpu(),
            "cores": len(os.sched_getaffinity(0)),
            "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9, 1),
            "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        },
        "versions": versions | {"cuda": torch.version.cuda, "compiler": compiler},
        "commit": _commit(),
    }


def _cpu() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def commit_of(checkout: Path, digits: int = 40) -> str | None:
    if not (checkout / ".git").exists():
        return None
    flags = ("--always", "--dirty", f"--abbrev={digits}", "--exclude=*")
    return _first_line("git", "-C", str(checkout), "describe", *flags)


def _commit() -> str | None:
    """Of the checkout, or of the git URL that pip installed. A wheel records none."""
    if (resources.ROOT / ".git").exists():
        return commit_of(resources.ROOT)
    for found in importlib.metadata.distributions(name="tbegen"):
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        commit: str | None = origin.get("vcs_info", {}).get("commit_id")
        return commit
    return None


def _first_line(*command: str) -> str | None:
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return output.partition("\n")[0]
