"""Removed helpers of the standard library and of ``torch._six`` that have no exact successor."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

__all__ = ["getargspec", "with_metaclass"]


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
