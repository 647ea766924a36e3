"""`python -m lightning_sp24`."""

import sys

from lightning_sp24.cli import main

if __name__ == "__main__":
    sys.exit(main())
