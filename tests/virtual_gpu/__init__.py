"""Two imaginary GPUs under an unmodified CUDA build of torch. See docs/testing.md.

Nothing here imports torch, so that a child process starts as it would without the virtual GPU.
"""

import ctypes
import functools
import os
from typing import NamedTuple

#: The folder of the built libraries, in a process that runs on the virtual GPU.
BUILD = os.environ.get("VGPU_BUILD")
ACTIVE = BUILD is not None
#: Whether values are never computed, so that only the host's work takes time.
INSTANT = os.environ.get("VGPU_INSTANT") == "1"


class Counts(NamedTuple):
    """What the host has asked of the devices. A copy within a device counts as a launch."""

    launches: int
    waits: int
    to_device: int
    to_host: int

    def since(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


@functools.cache
def runtime():
    """The library that stands in for CUDA's. It is preloaded, so this only finds it."""
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def ops_library():
    """The library that wraps torch's kernels. Import torch first."""
    return ctypes.CDLL(f"{BUILD}/ops.so")


def counts():
    return Counts(*(ctypes.c_long * len(Counts._fields)).in_dll(runtime(), "vgpu_counts"))
