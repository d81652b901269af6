"""Removed helpers of the standard library and of ``torch._six`` that have no exact successor."""

import functools
import inspect
import math
import os
import re
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

__all__ = [
    "LooseVersion",
    "StrictVersion",
    "copy_tree",
    "find_executable",
    "gcd",
    "getargspec",
    "strtobool",
    "with_metaclass",
]


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def getargspec(func: Callable[..., Any]) -> ArgSpec:
    """As before Python 3.11, except that annotations and keyword-only arguments are no error.

    Old code calls it on torch's functions, which have gained both since.
    """
    return ArgSpec(*inspect.getfullargspec(func)[:4])


def with_metaclass(meta: type, *bases: type) -> type:
    """A base class that gives its subclasses the metaclass ``meta``."""
    return meta("Base", bases, {})


def gcd(a: int, b: int) -> int:
    """Its sign is that of ``b``, or of ``a`` if ``b`` is 0."""
    return -math.gcd(a, b) if (b or a) < 0 else math.gcd(a, b)


def strtobool(val: str) -> int:
    for truth, words in enumerate(("n no f false off 0", "y yes t true on 1")):
        if val.lower() in words.split():
            return truth
    raise ValueError(f"invalid truth value {val!r}")


def find_executable(executable: str, path: str | None = None) -> str | None:
    return executable if os.path.isfile(executable) else shutil.which(executable, path=path)


def copy_tree(src: str, dst: str) -> list[str]:
    """Returns the files that it wrote."""
    written: list[str] = []
    shutil.copytree(
        src,
        dst,
        dirs_exist_ok=True,
        copy_function=lambda *ends: written.append(shutil.copy2(*ends)),
    )
    return written


@functools.total_ordering
class LooseVersion:
    """Compares the numbers and words of a version in turn, also with a plain string."""

    def __init__(self, vstring: str) -> None:
        self.vstring = vstring
        parts = re.findall(r"\d+|[a-z]+|[^\da-z.]+", vstring)
        self.version: Any = [int(part) if part.isdigit() else part for part in parts]

    def __str__(self) -> str:
        return self.vstring

    def __repr__(self) -> str:
        return f"{type(self).__name__} ({self.vstring!r})"

    def __eq__(self, other: object) -> bool:
        comparable = isinstance(other, (str, LooseVersion))
        return comparable and bool(self._key() == type(self)(str(other))._key())

    def __lt__(self, other: object) -> bool:
        return bool(self._key() < type(self)(str(other))._key())

    def _key(self) -> Any:
        return self.version


class StrictVersion(LooseVersion):
    """Two or three numbers, and perhaps a prerelease such as ``b2``, which comes before them."""

    def __init__(self, vstring: str) -> None:
        parts = re.fullmatch(r"(\d+)\.(\d+)(?:\.(\d+))?(?:([ab])(\d+))?", vstring)
        if not parts:
            raise ValueError(f"invalid version number {vstring!r}")
        self.vstring = vstring
        self.version = tuple(int(number or 0) for number in parts.group(1, 2, 3))
        self.prerelease = (parts[4], int(parts[5])) if parts[4] else None

    def _key(self) -> Any:
        return self.version, self.prerelease or ("final", 0)
