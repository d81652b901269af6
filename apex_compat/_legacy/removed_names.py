"""Puts the removed names of the catalog back, each only where it is missing.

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

from apex_compat._catalog._torch_private import only_raises
from apex_compat._catalog.removed import EMPTIED_MODULES, MEMBERS, REMOVED, REMOVED_MODULES, Removed
from apex_compat._legacy import callers, targets
from apex_compat._legacy.hooks import Hooks, SearchPath, find_after
from apex_compat._legacy.notices import Notices

__all__ = ["install"]


def install(hooks: Hooks, notices: Notices) -> None:
    restorer = _Restorer(hooks, notices)
    hooks.add_finder(_RemovedModuleFinder(restorer))
    parents = (name.rpartition(".")[0] for name in (*REMOVED, *REMOVED_MODULES))
    for module in dict.fromkeys([*parents, *EMPTIED_MODULES]):
        if module not in ("", "torch", *REMOVED_MODULES):
            targets.when_present(hooks, module, restorer.serve)
    hooks.when_imported("torch", restorer.serve_torch)
    for name in MEMBERS:
        owner = name.rpartition(".")[0]
        targets.when_present(hooks, owner, functools.partial(restorer.serve_member, name))


class _Restorer:
    def __init__(self, hooks: Hooks, notices: Notices) -> None:
        self.hooks = hooks
        self._notices = notices

    def serve(self, module: ModuleType) -> None:
        successor = (REMOVED_MODULES | EMPTIED_MODULES).get(module.__name__)
        previous = vars(module).get("__getattr__")

        def __getattr__(attribute: str) -> Any:
            name = f"{module.__name__}.{attribute}"
            if name in REMOVED:
                self._announce(name, REMOVED[name].fix)
                self.hooks.patch(module, attribute, _value(REMOVED[name]))
                return vars(module)[attribute]
            if name in REMOVED_MODULES:
                return importlib.import_module(name)
            home = importlib.import_module(successor) if successor else None
            if home and not attribute.startswith("__") and hasattr(home, attribute):
                self._announce(name, f"take it from {successor}")
                return getattr(home, attribute)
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
        # Importing this module in the usual way would put it in the place of the function.
        sys.modules["torch.tensor"] = tensor = ModuleType("torch.tensor")
        self.hooks.callback(sys.modules.pop, "torch.tensor", None)
        tensor.Tensor = torch.Tensor  # type: ignore[attr-defined]
        for name, row in REMOVED.items():
            module, _, attribute = name.rpartition(".")
            present = vars(torch).get(attribute)
            if module == "torch" and (present is None or only_raises(present)):
                function = self._on_first_call(name, row)
                for owner in (torch, torch.Tensor) if row.method else (torch,):
                    self.hooks.patch(owner, attribute, function)

    def serve_member(self, name: str, owner: type) -> None:
        if not hasattr(owner, attribute := name.rpartition(".")[2]):
            self.hooks.patch(owner, attribute, self._on_first_call(name, MEMBERS[name]))

    def _on_first_call(self, name: str, row: Removed) -> Callable[..., Any]:
        def restored(*args: Any, **kwargs: Any) -> Any:
            self._announce(name, row.fix)
            return _value(row)(*args, **kwargs)

        restored.__module__, _, restored.__qualname__ = name.rpartition(".")
        restored.__name__ = restored.__qualname__
        return restored

    def _announce(self, name: str, fix: str) -> None:
        # torch.compile asks numpy and torch for every name that it knows.
        if not (self._notices.has_said(name) or callers.is_torchs(callers.caller())):
            self._notices.say(name, f"{callers.place()}: restored {name}, which was removed: {fix}")


@functools.cache
def _value(row: Removed) -> Any:
    modules = {row.module.partition(".")[0]: __import__(row.module)} if row.module else {}
    return eval(row.value, modules)  # a constant of the catalog, as `migrate` would write it


class _RemovedModuleFinder:
    def __init__(self, restorer: _Restorer) -> None:
        self._restorer = restorer

    def find_spec(self, name: str, path: SearchPath, target: object = None) -> ModuleSpec | None:
        if name not in REMOVED_MODULES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in REMOVED_MODULES)
        ours = ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]
        return find_after(self, name, path) or ours

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        hooks, successor = self._restorer.hooks, REMOVED_MODULES[module.__name__]
        parts = (name.rpartition(".") for name in REMOVED)
        names = [name for parent, _, name in parts if parent == module.__name__]
        if successor:
            names += [n for n in vars(importlib.import_module(successor)) if not n.startswith("_")]
        vars(module)["__all__"] = names
        self._restorer.serve(module)
        package, _, name = module.__name__.rpartition(".")
        if package:
            hooks.patch(sys.modules[package], name, module)
        hooks.callback(sys.modules.pop, module.__name__, None)
