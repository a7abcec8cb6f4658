"""`python -m ...cross_check SPEC LIBRARY...` verifies libraries that were built elsewhere."""

import sys

from tbegen.spec.loading import load_signatures
from tbegen.toolchain import load
from tbegen.verify import verify

if __name__ == "__main__":
    spec, *libraries = sys.argv[1:]
    for library in libraries:
        load(library)
    reports = list(map(verify, load_signatures(spec)))
    print(*reports, sep="\n")
    sys.exit(not all(report.ok for report in reports))
