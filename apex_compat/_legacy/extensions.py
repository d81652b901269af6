"""Serves ``amp_C``, DCNv2 and the other compiled extensions under the names that old code uses."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from apex_compat._catalog import absent, names
from apex_compat._catalog.extensions import STAND_INS, Extension
from apex_compat._legacy.alias import alias_spec, give_name
from apex_compat._legacy.hooks import Hooks, SearchPath, WrappedLoader, find_after
from apex_compat._legacy.notices import Notices

__all__ = ["install"]


def install(hooks: Hooks, notices: Notices) -> None:
    hooks.add_finder(_ExtensionFinder(notices))


class _ExtensionFinder:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices

    def find_spec(self, name: str, path: SearchPath, target: object = None) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        row = STAND_INS.get(last)
        if row and not name.startswith(("apex.", "apex_compat.")):
            folders = [Path(folder) for folder in path or ()]
            if row.bare and not package:
                return self._bare(name, row, find_after(self, name, path))
            if row.vendored:
                return self._vendored(name, row, find_after(self, name, path))
            if package and row.home and row.home.is_in(package, folders):
                return self._unless_built(name, row, find_after(self, name, path), folders)
        if last == "DCNv2":
            # Projects tell their users to clone it there. An empty package leads on to `_vendored`.
            return find_after(self, name, path) or ModuleSpec(name, None, is_package=True)
        if name in names.LEFT_OUT and not package and not find_after(self, name, path):
            absent.refuse_if_left_out(name)
        return None

    def _bare(self, name: str, row: Extension, other: ModuleSpec | None) -> ModuleSpec | None:
        if other and not _is_original(other, row):
            return other if row.shadows else self._or_ours(other, row)
        if other:
            where = other.origin or "its folder"
            self._notices.say(name, f"`import {name}` gives {row.ours}, shadowing {where}")
        return alias_spec(name, row.ours)

    def _vendored(self, name: str, row: Extension, copy: ModuleSpec | None) -> ModuleSpec | None:
        if copy is None and name.split(".")[-2:][0].lower().startswith("dcnv2"):
            self._notices.say(name, f"{name} is missing, so {row.ours} takes its place")
            return alias_spec(name, row.ours)
        return copy and self._or_ours(copy, row)

    def _unless_built(
        self, name: str, row: Extension, built: ModuleSpec | None, folders: Sequence[Path]
    ) -> ModuleSpec | None:
        if built:
            return self._or_ours(built, row, folders)
        load = functools.partial(self._serve, name, row, folders, "is not built")
        return ModuleSpec(name, _Substitute(load))  # type: ignore[arg-type]

    def _or_ours(
        self, spec: ModuleSpec, row: Extension, folders: Sequence[Path] = ()
    ) -> ModuleSpec:
        """The module if it loads. If not, and it is the original, ours takes its place."""

        def give_way(error: Exception) -> None:
            if not row.is_marked(Path(spec.origin or "")):
                raise error
            self._serve(spec.name, row, folders, f"cannot load ({error})")

        if spec.origin and spec.loader:
            spec.loader = _GivingWay(spec.loader, give_way)  # type: ignore[assignment]
        return spec

    def _serve(self, name: str, row: Extension, folders: Sequence[Path], why: str) -> None:
        self._notices.say(name, f"{name} {why}, so {row.ours} takes its place")
        for part in [part for part in sys.modules if part.startswith(f"{name}.")]:
            del sys.modules[part]  # what a package imported before it failed
        ours = importlib.import_module(row.ours)
        bound = row.home.bound(folders) if row.home else []
        if added := [function for function in bound if not hasattr(ours, function)]:
            sys.modules[name] = _fork_of(ours, name, added)
        else:
            give_name(name, row.ours)


def _fork_of(ours: ModuleType, name: str, added: Sequence[str]) -> ModuleType:
    """Ours, with the functions that a fork added, which raise when they are called.

    Forks read them at import, as in ``ml_nms = _C.ml_nms``, and most models never call them.
    """
    fork = importlib.util.module_from_spec(ModuleSpec(name, None))
    vars(fork).update({key: getattr(ours, key) for key in (*ours.__all__, "__getattr__")})
    for function in added:
        setattr(fork, function, _refusal(name, function, ours.__name__))
    return fork


def _refusal(module: str, function: str, ours: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{module}.{function} was added by this fork, and {ours} has only the original's "
            f"functions. Write {function} in torch, or build the extension."
        )

    refuse.__name__ = refuse.__qualname__ = function
    return refuse


class _Substitute:
    """A loader that leaves it to ``load`` to put a module in ``sys.modules``."""

    def __init__(self, load: Callable[[], None]) -> None:
        self._load = load

    def create_module(self, spec: ModuleSpec) -> None:
        """The blank module is only a placeholder."""

    def exec_module(self, placeholder: ModuleType) -> None:
        self._load()


class _GivingWay(WrappedLoader):
    """Hands a failed import's error to ``give_way``. A compiled module fails as it is created."""

    def __init__(self, loader: Any, give_way: Callable[[Exception], None]) -> None:
        super().__init__(loader, self._load_or_give_way)
        self._give_way = give_way
        self._error: Exception | None = None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        try:
            return self._loader.create_module(spec)
        except (ImportError, OSError) as error:
            self._error = error
            return None

    def _load_or_give_way(self, loader: Any, module: ModuleType) -> None:
        try:
            if self._error:
                raise self._error
            loader.exec_module(module)
        except (ImportError, OSError) as error:
            self._give_way(error)


def _is_original(spec: ModuleSpec, row: Extension) -> bool:
    if spec.origin:
        return row.replaces(Path(spec.origin))
    # A bare folder is the user's package if it holds modules, and else only shares the name. So
    # does a clone of the original, which has the package one level down.
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    if not row.shadows and any(row.is_marked(f / spec.name / "__init__.py") for f in folders):
        return True
    return not any(file.suffix in (".py", ".so", ".pyd") for f in folders for file in f.rglob("*"))
