"""Counts which kernel ran where."""

from collections import defaultdict
from typing import NamedTuple

TORCH = "torch"

#: Calls by (kernel, backend, reason).
calls: defaultdict[tuple[str, str, str | None], int] = defaultdict(int)


class Usage(NamedTuple):
    """How often a kernel ran on a backend. ``reason`` says why, if that backend is "torch"."""

    kernel: str
    backend: str
    calls: int
    reason: str | None


def usage() -> list[Usage]:
    """What has run since the last `reset_usage`, in the order of first use."""
    return [Usage(name, backend, n, why) for (name, backend, why), n in list(calls.items())]


def reset_usage() -> None:
    """Forget the counts. Built kernels stay built."""
    calls.clear()
