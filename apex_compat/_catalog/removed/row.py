"""One removed name, and short ways to write its row."""

from typing import NamedTuple

__all__ = ["Removed", "moved", "ours"]


class Removed(NamedTuple):
    """``run`` restores it, ``migrate`` rewrites or reports it, and ``doctor`` lists it."""

    #: An expression with the old value. It starts with ``module``, or uses only builtins.
    value: str
    module: str = ""
    #: What to do by hand, where putting ``value`` in the source would not be right.
    advice: str = ""
    #: False for a name that came back with another meaning, so that its use proves nothing.
    reported: bool = True
    #: For a function of ``torch``: whether it was a method of tensors too.
    method: bool = False

    @property
    def fix(self) -> str:
        return self.advice or f"use {self.value}"


def moved(name: str, advice: str = "") -> Removed:
    return Removed(name, name.rpartition(".")[0], advice)


def ours(expression: str, advice: str) -> Removed:
    """Something in ``apex_compat._legacy.restored``, given as ``module.name`` or a call of it."""
    package = "apex_compat._legacy.restored"
    return Removed(f"{package}.{expression}", f"{package}.{expression.partition('.')[0]}", advice)
