"""Changes to the interpreter that can be undone: finders, patches and calls after an import."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from apex_compat._patches import Patches

__all__ = ["Hooks", "SearchPath", "WrappedLoader", "find_after"]

SearchPath = Sequence[str] | None


class Hooks(contextlib.ExitStack):
    """Each method makes one change, and `close` takes them all back, the latest first."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = Patches()
        self._waiting: dict[str, list[Callable[[ModuleType], object]]] = {}

    def patch(self, owner: object, name: str, value: object) -> None:
        self.callback(self.patches.undo)
        self.patches.replace(owner, name, lambda _: value)

    def set_environment(self, name: str, value: str) -> None:
        original = os.environ.get(name)
        os.environ[name] = value
        if original is None:
            self.callback(os.environ.pop, name, None)
        else:
            self.callback(os.environ.__setitem__, name, original)

    def insert(self, items: list[Any], index: int, item: object) -> None:
        items.insert(index, item)
        self.callback(_discard, items, item)

    def add_finder(self, finder: object) -> None:
        """Ask ``finder`` before all that are there now."""
        self.insert(sys.meta_path, 0, finder)

    def when_imported(self, name: str, action: Callable[[ModuleType], object]) -> None:
        """Call ``action`` with a module once it is loaded, which is left to the program.

        Scripts set CUDA_VISIBLE_DEVICES and OMP_NUM_THREADS before they import torch.
        """
        if module := sys.modules.get(name):
            action(module)
            return
        if self not in sys.meta_path:
            self.add_finder(self)
            self.callback(self._waiting.clear)
        self._waiting.setdefault(name, []).append(action)

    def find_spec(self, name: str, path: SearchPath, target: object = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        spec = find_after(self, name, path)
        if spec and spec.loader:
            spec.loader = WrappedLoader(spec.loader, self._load_and_act)  # type: ignore[assignment]
        return spec

    def _load_and_act(self, loader: Any, module: ModuleType) -> None:
        loader.exec_module(module)
        for action in self._waiting.pop(module.__name__, ()):
            action(module)


def _discard(items: list[Any], item: object) -> None:
    if item in items:
        items.remove(item)


class WrappedLoader:
    """Lets ``load`` run a module in place of its loader, and leaves no trace on the module."""

    def __init__(self, loader: Any, load: Callable[[Any, ModuleType], None]) -> None:
        self._loader = loader
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__, "the import system has set it"
        module.__loader__ = module.__spec__.loader = self._loader
        self._load(self._loader, module)


def find_after(finder: Any, name: str, path: SearchPath) -> ModuleSpec | None:
    """What the finders that come after ``finder`` would find."""
    for other in sys.meta_path[sys.meta_path.index(finder) + 1 :]:
        if hasattr(other, "find_spec") and (spec := other.find_spec(name, path, None)):
            return spec
    return None
