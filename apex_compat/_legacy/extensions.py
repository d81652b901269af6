"""Serves ``amp_C``, DCNv2 and the other compiled extensions under the names that old code uses."""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from apex_compat._catalog import absent, names
from apex_compat._catalog.extensions import EXTENSIONS, VENDORED, Extension
from apex_compat._legacy.alias import alias_spec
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
        if name in EXTENSIONS:
            return self._bare(name, find_after(self, name, path))
        if last in VENDORED and not package.startswith(("apex.", "apex_compat.")):
            return self._vendored(name, VENDORED[last], find_after(self, name, path))
        if last == "DCNv2":
            # Projects tell their users to clone it there. An empty package leads on to `_vendored`.
            return find_after(self, name, path) or ModuleSpec(name, None, is_package=True)
        if name in names.LEFT_OUT and not package and not find_after(self, name, path):
            absent.refuse_if_left_out(name)
        return None

    def _bare(self, name: str, other: ModuleSpec | None) -> ModuleSpec | None:
        extension = EXTENSIONS[name]
        if other and not _is_original(other, extension):
            return other
        if other:
            where = other.origin or "its folder"
            self._notices.say(name, f"`import {name}` gives {extension.ours}, shadowing {where}")
        return alias_spec(name, extension.ours)

    def _vendored(
        self, name: str, extension: Extension, copy: ModuleSpec | None
    ) -> ModuleSpec | None:
        if copy is None and f".{name}".split(".")[-2].lower().startswith("dcnv2"):
            self._notices.say(name, f"{name} is missing, so {extension.ours} takes its place")
            return alias_spec(name, extension.ours)
        if copy and copy.origin and extension.marker in Path(copy.origin).read_bytes():
            load = functools.partial(self._load_or_redirect, extension)
            copy.loader = WrappedLoader(copy.loader, load)  # type: ignore[assignment]
        return copy

    def _load_or_redirect(self, extension: Extension, loader: Any, module: ModuleType) -> None:
        try:
            loader.exec_module(module)
        except (ImportError, OSError) as error:
            name = module.__name__
            self._notices.say(
                name, f"{name} cannot load ({error}), so {extension.ours} takes its place"
            )
            sys.modules[name] = importlib.import_module(extension.ours)


def _is_original(spec: ModuleSpec, extension: Extension) -> bool:
    if spec.origin:
        return extension.replaces(Path(spec.origin))
    # A bare folder is the user's package if it holds modules, and else only shares the name.
    folders = map(Path, spec.submodule_search_locations or ())
    return not any(file.suffix in (".py", ".so", ".pyd") for f in folders for file in f.rglob("*"))
