"""`python -m tbegen`."""

import sys

from tbegen.cli import main

if __name__ == "__main__":
    sys.exit(main())
