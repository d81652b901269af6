"""Puts the removed names of the catalog back on their modules, each only where it is missing.

This reaches installed packages too, whose source is never rewritten. A name is made on first use
by the module's ``__getattr__``, which Python does not call for any name that exists.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from apex_compat._catalog.removed import REMOVED
from apex_compat._legacy import _torch_private
from apex_compat._legacy.hooks import Hooks, SearchPath, find_after
from apex_compat._legacy.notices import Notices

__all__ = ["install"]

_SIX = "torch._six"


def install(hooks: Hooks, notices: Notices) -> None:
    restorer = _Restorer(hooks, notices)
    hooks.add_finder(_SixFinder(restorer))
    for module in dict.fromkeys(name.rpartition(".")[0] for name in REMOVED):
        if module != _SIX:
            hooks.when_imported(module, restorer.serve)
    hooks.when_imported("torch", restorer.replace_stubs)
    hooks.when_imported("torch.utils.data.dataloader", restorer.add_next)


class _Restorer:
    def __init__(self, hooks: Hooks, notices: Notices) -> None:
        self.hooks = hooks
        self._notices = notices

    def serve(self, module: ModuleType) -> None:
        previous = vars(module).get("__getattr__")

        def __getattr__(attribute: str) -> Any:
            name = f"{module.__name__}.{attribute}"
            if name == _SIX:
                return importlib.import_module(name)
            if name in REMOVED:
                self._announce(name, REMOVED[name].fix)
                self.hooks.patch(module, attribute, _value(name))
                return vars(module)[attribute]
            if previous:
                return previous(attribute)
            message = f"module {module.__name__!r} has no attribute {attribute!r}"
            raise AttributeError(message, name=attribute, obj=module)

        self.hooks.patch(module, "__getattr__", __getattr__)

    def replace_stubs(self, torch: ModuleType) -> None:
        """torch keeps some removed functions and methods, only to raise an error."""
        for name in REMOVED:
            attribute = name.removeprefix("torch.")
            if _torch_private.only_raises(vars(torch).get(attribute)):
                function = self._on_first_call(name)
                self.hooks.patch(torch, attribute, function)
                if hasattr(torch.Tensor, attribute):
                    self.hooks.patch(torch.Tensor, attribute, function)

    def _on_first_call(self, name: str) -> Callable[..., Any]:
        def restored(*args: Any, **kwargs: Any) -> Any:
            self._announce(name, REMOVED[name].fix)
            return _value(name)(*args, **kwargs)

        restored.__module__, _, restored.__qualname__ = name.rpartition(".")
        restored.__name__ = restored.__qualname__
        return restored

    def add_next(self, dataloader: ModuleType) -> None:
        def next_batch(iterator: Any) -> Any:
            self._announce("DataLoader iterators' .next()", "use next(iterator)")
            return next(iterator)

        base = _torch_private.dataloader_iterator(dataloader)
        if base and not hasattr(base, "next"):
            self.hooks.patch(base, "next", next_batch)

    def _announce(self, name: str, fix: str) -> None:
        user = sys._getframe(2)
        while user.f_back and user.f_code.co_filename.startswith("<frozen importlib"):
            user = user.f_back
        where = f"{user.f_code.co_filename}:{user.f_lineno}"
        self._notices.say(name, f"{where}: restored {name}, which was removed: {fix}")


@functools.cache
def _value(name: str) -> Any:
    removed = REMOVED[name]
    modules = (
        {removed.module.partition(".")[0]: __import__(removed.module)} if removed.module else {}
    )
    return eval(removed.value, modules)  # a constant of the catalog, as `migrate` would write it


class _SixFinder:
    """``torch._six`` is an empty module, whose names are served like all other removed ones."""

    def __init__(self, restorer: _Restorer) -> None:
        self._restorer = restorer

    def find_spec(self, name: str, path: SearchPath, target: object = None) -> ModuleSpec | None:
        if name != _SIX:
            return None
        return find_after(self, name, path) or ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, six: ModuleType) -> None:
        prefix = f"{_SIX}."
        vars(six)["__all__"] = [n.removeprefix(prefix) for n in REMOVED if n.startswith(prefix)]
        self._restorer.serve(six)
        self._restorer.hooks.patch(sys.modules["torch"], "_six", six)
        self._restorer.hooks.callback(sys.modules.pop, _SIX, None)
