"""The entry point of `python -m gradpatch`."""

import sys

from gradpatch.cli import main

if __name__ == "__main__":
    sys.exit(main())
