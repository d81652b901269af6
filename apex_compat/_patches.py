"""Every change that amp makes to torch or to someone else's code, kept so that it can be undone."""

from collections.abc import Callable
from typing import Any

import wrapt

_ABSENT = object()
_undo: dict[object, Callable[[], object]] = {}


def applied(key: object) -> bool:
    return key in _undo


def remember(key: object, undo_it: Callable[[], object]) -> None:
    """Note a change made by other means, such as a hook, and how to take it back."""
    _undo[key] = undo_it


def key_of(owner: object, name: str) -> tuple[int, str]:
    return id(owner), name  # the undo function keeps the owner, and so its id, alive


def replace(owner: object, name: str, value: object) -> None:
    """Set an attribute of a class or module, unless it is patched already."""
    _patch(owner, name, lambda: setattr(owner, name, value))


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a function with a wrapt wrapper, unless it is patched already."""
    _patch(owner, name, lambda: wrapt.wrap_function_wrapper(owner, name, wrapper))


def undo(key: object) -> None:
    if key in _undo:
        _undo.pop(key)()


def undo_all() -> None:
    for key in reversed(list(_undo)):
        undo(key)


def _patch(owner: object, name: str, apply: Callable[[], object]) -> None:
    if applied(key_of(owner, name)):
        return
    original = getattr(owner, "__dict__", {}).get(name, _ABSENT)
    apply()
    if original is _ABSENT:
        remember(key_of(owner, name), lambda: delattr(owner, name))
    else:
        remember(key_of(owner, name), lambda: setattr(owner, name, original))
