"""`python -m gocunets_py` is the `gocunets` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
