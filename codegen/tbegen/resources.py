"""Where the package, templates/, csrc/ and cmake/ are."""

import functools
import hashlib
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel holds them inside the package, a checkout beside codegen/.
ROOT = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parents[1]


@functools.cache
def digest() -> str:
    """Changes whenever one of their files does, or the compiler that prints into the templates."""
    hasher = hashlib.sha256()
    files = [(ROOT, f"{folder}/**/[!.]*") for folder in ("templates", "csrc", "cmake")]
    for root, pattern in (*files, (PACKAGE, "compiler/*.py")):
        for path in sorted(filter(Path.is_file, root.glob(pattern))):
            hasher.update(path.relative_to(root).as_posix().encode())
            hasher.update(hashlib.sha256(path.read_bytes()).digest())
    return hasher.hexdigest()[:16]
