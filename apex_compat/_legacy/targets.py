"""Finding the functions that the catalog names, and putting wrappers in their place."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from apex_compat._legacy.cures import _torch_private
from apex_compat._legacy.hooks import Hooks
from apex_compat._patches import Patches

__all__ = ["Function", "when_present", "wrap"]

Function = Callable[..., Any]


def when_present(hooks: Hooks, name: str, action: Callable[[Any], object]) -> None:
    """Call ``action`` with the module or class of that dotted name, once it is imported.

    Its package is loaded whole by then, so what torch has stored for its own use is the original.
    """
    first, *parts = name.split(".")

    def descend(path: str, parts: list[str], owner: Any) -> None:
        if not parts:
            action(owner)
        elif inspect.isclass(member := vars(owner).get(parts[0])):
            descend(path, parts[1:], member)
        else:
            path = f"{path}.{parts[0]}"
            hooks.when_imported(path, functools.partial(descend, path, parts[1:]))

    hooks.when_imported(first, functools.partial(descend, first, parts))


def wrap(hooks: Hooks, name: str, make: Callable[[Function], Function]) -> None:
    """Replace a function or method by what ``make`` builds of it, on top of any earlier wrapper."""
    path, _, attribute = name.rpartition(".")

    def replace(owner: Any) -> None:
        if (original := getattr(owner, attribute, None)) is None:
            return
        wrapper = functools.wraps(original)(make(original))
        if not inspect.isfunction(original):  # pickle finds the wrapper by these two
            is_method = inspect.isclass(owner)
            wrapper.__module__ = owner.__module__ if is_method else path
            wrapper.__qualname__ = f"{owner.__name__}.{attribute}" if is_method else attribute
        if path == "numpy":
            wrapper = _as_numpy_function(original, wrapper)
        elif path.startswith("torch"):
            _torch_private.stand_for(hooks, sys.modules["torch"], wrapper, original)
        patches = Patches()
        hooks.callback(patches.undo)
        patches.replace(owner, attribute, lambda _: wrapper)
        # pickle looks for a function in the module that defines it.
        home = sys.modules.get(wrapper.__module__)
        if home not in (None, owner) and vars(home).get(attribute) is original:
            patches.replace(home, attribute, lambda _: wrapper)

    when_present(hooks, path, replace)


def _as_numpy_function(original: Function, wrapper: Function) -> Any:
    own_class = type(original.__name__, (_NumpyFunction,), {"__call__": staticmethod(wrapper)})
    return functools.update_wrapper(own_class(), original)


class _NumpyFunction:
    """It equals the original, since numba and array libraries keep tables keyed by function."""

    def __eq__(self, other: object) -> bool:
        return other is self or other is vars(self)["__wrapped__"]

    def __hash__(self) -> int:
        return hash(vars(self)["__wrapped__"])

    def __reduce__(self) -> Any:
        return vars(self)["__name__"]
