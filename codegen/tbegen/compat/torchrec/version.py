"""The adapter overrides private parts of TorchRec, so it insists on a tested release."""

import importlib
import importlib.metadata

from tbegen.errors import SpecError

TESTED = "1.8"


def require_tested_version() -> None:
    torchrec = importlib.import_module("torchrec")
    found = getattr(torchrec, "__version__", None) or importlib.metadata.version("torchrec")
    if found.split(".")[:2] != TESTED.split("."):
        raise SpecError(
            f"TorchRec {found} is installed, and tbegen's sharders are tested with version "
            f"{TESTED} only; install torchrec=={TESTED}.*, or pass allow_untested_version=True"
        )
