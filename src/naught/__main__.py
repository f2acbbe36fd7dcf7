"""`python -m naught`, which is also what `torchrun -m naught train` runs."""

import sys

from naught.cli import main

if __name__ == "__main__":
    sys.exit(main())
