"""`python -m polyshape`."""

import sys

from polyshape.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
