"""Compiles, loads, checks and launches kernels. It knows nothing of what they compute."""

from .backend import Backend
from .kernel import Kernel
from .source import Entry, Family
from .structs import Pointer, Scalar, pack, struct
from .writes import mark_written

__all__ = [
    "Backend",
    "Entry",
    "Family",
    "Kernel",
    "Pointer",
    "Scalar",
    "mark_written",
    "pack",
    "struct",
]
