"""Puts the removed names of the catalog back on their modules, each only where it is missing.

This reaches installed packages too, whose source is never rewritten. Most names are made on first
use by the module's ``__getattr__``, which Python does not call for any name that exists.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from apex_compat._catalog.removed import REMOVED, REMOVED_MODULES
from apex_compat._legacy import _torch_private
from apex_compat._legacy.hooks import Hooks, SearchPath, find_after
from apex_compat._legacy.notices import Notices

__all__ = ["install"]


def install(hooks: Hooks, notices: Notices) -> None:
    restorer = _Restorer(hooks, notices)
    hooks.add_finder(_RemovedModuleFinder(restorer))
    for module in dict.fromkeys(name.rpartition(".")[0] for name in REMOVED):
        if module not in ("torch", *REMOVED_MODULES):
            hooks.when_imported(module, restorer.serve)
    hooks.when_imported("torch", restorer.serve_torch)
    hooks.when_imported("torch.utils.data.dataloader", restorer.add_next)


class _Restorer:
    def __init__(self, hooks: Hooks, notices: Notices) -> None:
        self.hooks = hooks
        self._notices = notices

    def serve(self, module: ModuleType) -> None:
        previous = vars(module).get("__getattr__")

        def __getattr__(attribute: str) -> Any:
            name = f"{module.__name__}.{attribute}"
            if name in REMOVED:
                self._announce(name, REMOVED[name].fix)
                self.hooks.patch(module, attribute, _value(name))
                return vars(module)[attribute]
            if previous:
                return previous(attribute)
            message = f"module {module.__name__!r} has no attribute {attribute!r}"
            raise AttributeError(message, name=attribute, obj=module)

        self.hooks.patch(module, "__getattr__", __getattr__)

    def serve_torch(self, torch: ModuleType) -> None:
        """torch's own ``__getattr__`` stays, since torch filters its warnings by their caller.

        Some removed functions and methods are still there, only to raise an error.
        """
        importlib.import_module("torch._six")
        for name in REMOVED:
            module, _, attribute = name.rpartition(".")
            present = vars(torch).get(attribute)
            if module == "torch" and (present is None or _torch_private.only_raises(present)):
                function = self._on_first_call(name)
                self.hooks.patch(torch, attribute, function)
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


class _RemovedModuleFinder:
    def __init__(self, restorer: _Restorer) -> None:
        self._restorer = restorer

    def find_spec(self, name: str, path: SearchPath, target: object = None) -> ModuleSpec | None:
        if name not in REMOVED_MODULES:
            return None
        return find_after(self, name, path) or ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        prefix = f"{module.__name__}."
        vars(module)["__all__"] = [n.removeprefix(prefix) for n in REMOVED if n.startswith(prefix)]
        self._restorer.serve(module)
        package, _, name = module.__name__.rpartition(".")
        self._restorer.hooks.patch(sys.modules[package], name, module)
        self._restorer.hooks.callback(sys.modules.pop, module.__name__, None)
