"""The parts of ``imp`` with which scripts load a config or a model from a path."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, PathFinder, SourceFileLoader
from types import ModuleType
from typing import IO, Any

__all__ = [
    "C_EXTENSION",
    "PKG_DIRECTORY",
    "PY_SOURCE",
    "find_module",
    "load_module",
    "load_source",
    "new_module",
]

PY_SOURCE, C_EXTENSION, PKG_DIRECTORY = 1, 3, 5
Description = tuple[str, str, int]


def new_module(name: str) -> ModuleType:
    return ModuleType(name)


def load_source(name: str, pathname: str, file: object = None) -> ModuleType:
    return _load(SourceFileLoader(name, os.fspath(pathname)))


def find_module(
    name: str, path: Sequence[str] | None = None
) -> tuple[IO[Any] | None, str, Description]:
    importlib.invalidate_caches()
    spec = PathFinder.find_spec(name, path)
    if spec is None or spec.origin is None:
        raise ImportError(f"No module named {name!r}", name=name)
    if spec.submodule_search_locations is not None:
        return None, os.path.dirname(spec.origin), ("", "", PKG_DIRECTORY)
    mode, kind = ("r", PY_SOURCE) if spec.origin.endswith(".py") else ("rb", C_EXTENSION)
    return open(spec.origin, mode), spec.origin, (os.path.splitext(spec.origin)[1], mode, kind)


def load_module(name: str, file: object, filename: str, details: Description) -> ModuleType:
    if details[2] == C_EXTENSION:
        return _load(ExtensionFileLoader(name, filename))
    is_package = details[2] == PKG_DIRECTORY
    return load_source(name, os.path.join(filename, "__init__.py") if is_package else filename)


def _load(loader: SourceFileLoader | ExtensionFileLoader) -> ModuleType:
    """A module of that name that is loaded already is run again, as ``imp`` did."""
    spec = importlib.util.spec_from_file_location(loader.name, loader.path, loader=loader)
    assert spec is not None, "it was given a loader"
    is_new = loader.name not in sys.modules
    module = sys.modules.setdefault(loader.name, importlib.util.module_from_spec(spec))
    module.__file__ = loader.path
    try:
        loader.exec_module(module)
    except BaseException:
        if is_new:
            del sys.modules[loader.name]
        raise
    return sys.modules[loader.name]
