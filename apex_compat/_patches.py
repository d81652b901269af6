"""The patches that this package applies to other code, recorded so that they can be undone.

docs/architecture.md lists each patch by its label, and a test checks that list.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any

Undo = Callable[[], object]

_ABSENT = object()
_lock = threading.RLock()
#: Patches that were undone after a later patch had wrapped them, and so are still installed. Maps
#: the id of each to (the patch, what it replaced), so that undoing the later one removes both.
_buried: dict[int, tuple[object, object]] = {}


class Patches:
    """A group of patches that are undone together. Applying one a second time does nothing."""

    def __init__(self) -> None:
        self._applied: dict[Hashable, tuple[str, Undo]] = {}
        self._done: set[Callable[[], object]] = set()

    def __bool__(self) -> bool:
        return bool(self._applied)

    def once(self, install: Callable[[], object]) -> None:
        """Call a function that applies several patches, unless they are in effect."""
        if install not in self._done:
            with _lock:  # DataParallel's threads open their first scopes at the same moment
                if install not in self._done:
                    install()
                    self._done.add(install)

    def labels(self) -> set[str]:
        return {label for label, _ in self._applied.values()}

    def add(self, label: str, apply: Callable[[], Undo]) -> None:
        """Call ``apply``, which makes any change and returns a function that undoes it."""
        if label not in self._applied:
            self._applied[label] = label, apply()

    def replace(
        self, owner: Any, name: str, make: Callable[[Any], object], label: str = ""
    ) -> None:
        """Set an attribute of a class or module to what ``make`` builds from its present value."""
        self._set(
            owner,
            name,
            label,
            lambda: setattr(owner, name, make(inspect.getattr_static(owner, name, None))),
        )

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any], label: str = "") -> None:
        """Wrap a function with a wrapt wrapper."""
        import wrapt  # the command line starts without it

        self._set(owner, name, label, lambda: wrapt.wrap_function_wrapper(owner, name, wrapper))

    def undo(self) -> None:
        self._done.clear()
        while self._applied:
            _, (_, undo) = self._applied.popitem()
            undo()

    def _set(self, owner: Any, name: str, label: str, apply: Callable[[], object]) -> None:
        if (key := (id(owner), name)) not in self._applied:
            original = _own(owner, name)
            apply()
            title = getattr(owner, "__qualname__" if inspect.isclass(owner) else "__name__", "")
            undo = functools.partial(_put_back, owner, name, _own(owner, name), original)
            self._applied[key] = label or f"{title}.{name}", undo


def _own(owner: object, name: str) -> object:
    return getattr(owner, "__dict__", {}).get(name, _ABSENT)


def _put_back(owner: object, name: str, patch: object, original: object) -> None:
    if _own(owner, name) is not patch:  # removing it would remove the later patch too
        _buried[id(patch)] = patch, original
        return
    while id(original) in _buried:
        _, original = _buried.pop(id(original))
    if original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


#: For initialized models and their optimizers.
MODELS = Patches()
#: For ``amp.init``.
HANDLE = Patches()
#: For ``protect``.
PROTECTION = Patches()
#: For replay, repair and the op table, which those three share.
SCOPES = Patches()


def undo(group: Patches) -> None:
    """Undo `MODELS`, `HANDLE` or `PROTECTION`. Once none of them is left, undo `SCOPES` too."""
    group.undo()
    if not (MODELS or HANDLE or PROTECTION):
        SCOPES.undo()
