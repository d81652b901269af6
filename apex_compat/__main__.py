"""``python -m apex_compat``, the same as the ``apex-compat`` command."""

import sys

from apex_compat.cli import main

if __name__ == "__main__":
    sys.exit(main())
