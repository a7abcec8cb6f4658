"""The two Python environments: this one, and a clean one with the candidate."""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from tbegen import resources
from tbegen.errors import BuildError, SpecError


@attrs.frozen
class Environment:
    name: str
    python: Path
    variables: dict[str, str]
    log: Path

    def run(self, *arguments: str | Path, **variables: str) -> "subprocess.CompletedProcess[str]":
        """Runs this environment's Python, and adds what it prints to the log."""
        command = [str(self.python), *map(str, arguments)]
        result = subprocess.run(
            command,
            env=self.variables | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        with self.log.open("a", encoding="utf-8") as log:
            log.write(f"\n==== {self.name}: {shlex.join(command)}\n{result.stdout}{result.stderr}")
        return result


def current(cache: Path, log: Path) -> Environment:
    variables = os.environ | {"TBEGEN_CACHE_DIR": str(cache), "TBEGEN_NO_COMPILE": ""}
    return Environment("current", Path(sys.executable), variables, log)


def create(folder: Path, cache: Path, log: Path) -> Environment:
    """An empty environment, which sees this tbegen and none of the packages beside it."""
    made_here = any(path.is_symlink() for path in folder.glob("lib/*/site-packages/tbegen"))
    if folder.exists() and not made_here:
        raise SpecError(f"{folder} is in the way; remove it, or use another output folder")
    here = current(cache, log)
    _require(here, "make a virtual environment", "-m", "venv", "--clear", folder)
    variables = {k: v for k, v in here.variables.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    variables["PATH"] = os.pathsep.join([str(folder / "bin"), *os.get_exec_path()])
    site = next(folder.glob("lib/*/site-packages"))
    (site / "tbegen").symlink_to(resources.PACKAGE)
    # Only the version, which results record. pip need not know its requirements.
    version = importlib.metadata.version("tbegen")
    (info := site / f"tbegen-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tbegen\nVersion: {version}\n")
    return Environment("candidate", folder / "bin/python", variables, log)


def dependencies() -> list[str]:
    """What tbegen needs beside torch."""
    try:
        listed = importlib.metadata.requires("tbegen") or []
    except importlib.metadata.PackageNotFoundError:
        raise BuildError("tbegen is not installed; run `pip install` on its checkout") from None
    return [each for each in listed if not re.search(r"^torch\b|\bextra ==", each)]


def install(environment: Environment, requirements: Sequence[str], report: Path) -> dict[str, Any]:
    """Installs with pip, and gives torch's wheel, its hash and every resolved version."""
    flags = ["--disable-pip-version-check", "--no-compile", "--report", str(report)]
    task = f"install {requirements[0]}"
    _require(environment, task, "-m", "pip", "install", *flags, *requirements)
    installed = {
        each["metadata"]["name"]: each for each in json.loads(report.read_bytes())["install"]
    }
    source = installed["torch"]["download_info"]
    wheel = urllib.parse.unquote(urllib.parse.urlsplit(source["url"]).path).rpartition("/")[2]
    versions = {name: installed[name]["metadata"]["version"] for name in sorted(installed)}
    return {"wheel": wheel, "hashes": source["archive_info"]["hashes"], "versions": versions}


def failure(result: "subprocess.CompletedProcess[str]") -> str:
    """The line that most likely says why a command failed."""
    lines = (result.stdout + result.stderr).strip().splitlines()
    telling = [line for line in lines if re.match(r"MISMATCH|ERROR:|tbegen:|\S*Error:", line)]
    said = f": {(telling or lines)[-1].strip():.300}" if lines else ""
    return f"exit status {result.returncode}{said}"


def _require(environment: Environment, task: str, *arguments: str | Path) -> None:
    result = environment.run(*arguments)
    if result.returncode:
        raise BuildError(f"cannot {task} ({failure(result)}); see {environment.log}")
