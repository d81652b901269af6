"""``python -m tests.virtual_gpu [--optional] [Python's arguments]``: Python on the virtual GPU.

Where it cannot run, that is an error. With ``--optional``, plain Python runs instead.
"""

import os
import sys

from . import build

optional = sys.argv[1:2] == ["--optional"]
try:
    environment = build.environment()
except build.Unavailable as reason:
    print(f"The virtual GPU cannot run here: {reason}", file=sys.stderr)
    if not optional:
        sys.exit(1)
    environment = os.environ
os.execve(sys.executable, [sys.executable, *sys.argv[1 + optional :]], environment)
