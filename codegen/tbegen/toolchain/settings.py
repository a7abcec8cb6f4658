"""What the environment and the machine decide about a library. Reading it starts no process."""

import functools
import hashlib
import itertools
import os
import platform
import re
from collections.abc import Collection
from pathlib import Path

import attrs

from tbegen.errors import BuildError
from tbegen.toolchain.probe import cuda_architectures


@attrs.frozen
class Settings:
    """A field that concerns a target which is not built is empty."""

    platform: str
    cxx_flags: str
    sanitize: str
    march: str
    cpu_features: str
    """A digest of what `-march=native` means here."""
    cuda_flags: str
    architectures: tuple[str, ...] = attrs.field(converter=tuple[str, ...])

    @classmethod
    def current(cls, targets: Collection[str]) -> "Settings":
        march = (_word("TBEGEN_MARCH", "x86-64-v3") or "native") if "cpu" in targets else ""
        try:
            architectures = cuda_architectures() if "cuda" in targets else ()
        except ValueError as error:
            raise BuildError(str(error)) from None
        return cls(
            platform=platform.machine(),
            cxx_flags=os.environ.get("CXXFLAGS", "").strip(),
            sanitize=_word("TBEGEN_SANITIZE", "address,undefined"),
            march=march,
            cpu_features=cpu_features() if "native" in march else "",
            cuda_flags=os.environ.get("CUDAFLAGS", "").strip() if "cuda" in targets else "",
            architectures=architectures,
        )

    def covers(self, wanted: "Settings") -> bool:
        """Whether code built with these settings will do where `wanted` would be used."""
        fields = ["platform", "cxx_flags", "sanitize"]
        fields += ["march", "cpu_features"] if wanted.march else []
        fields += ["cuda_flags"] if wanted.architectures else []
        return set(wanted.architectures) <= set(self.architectures) and all(
            getattr(self, field) == getattr(wanted, field) for field in fields
        )


def compiling_is_forbidden() -> bool:
    return os.environ.get("TBEGEN_NO_COMPILE", "").lower() not in ("", "0", "false", "no", "off")


def short_digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


@functools.cache
def cpu_features() -> str:
    with Path("/proc/cpuinfo").open() as lines:
        listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return short_digest(*sorted(listed.partition(":")[2].split()))


@functools.cache
def cpu_model() -> str:
    """With its numbers, since a virtual machine gives many generations one name."""
    with Path("/proc/cpuinfo").open() as lines:
        pairs = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        facts = {key.strip(): value.strip() for key, _, value in pairs}
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = [f"{key.split()[-1]} {facts[key]}" for key in keys if key in facts]
    return ", ".join([facts.get("model name", platform.machine()), *numbers])


def _word(variable: str, example: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[\w.,+-]*", value, re.ASCII):
        raise BuildError(f"{variable} is {value!r}; use a value such as {example}, or unset it")
    return value
