"""`python -m headrace`."""

import sys

if __name__ == "__main__":
    from headrace.cli.main import main

    sys.exit(main())
