"""Errors that name the replacement of a module that was left out, and lazy subpackages."""

import importlib
import importlib.util
import sys
from types import FrameType, ModuleType

from apex_compat._catalog import names

__all__ = ["LeftOutFinder", "refuse_if_left_out", "submodule"]


class LeftOutFinder:
    """Sits last in ``sys.meta_path``, so it only ever improves the error of a failing import."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("apex_compat."):
            refuse_if_left_out(name)


def refuse_if_left_out(name: str) -> None:
    """From inside a finder, fail the import of a module that was left out."""
    message = names.left_out(name)
    if message and not _only_asking():
        # `from package import module` swallows the error if it carries that module's exact name.
        raise ModuleNotFoundError(message, name=names.to_apex(name))


def _only_asking() -> bool:
    """Whether the search came from ``importlib.util.find_spec``, whose callers expect None."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    return bool(frame and frame.f_back and frame.f_back.f_globals is vars(importlib.util))


def submodule(package: str, name: str) -> ModuleType:
    """Import ``package.name``, on behalf of the package's ``__getattr__``."""
    module = f"{package}.{name}"
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(module):
        return importlib.import_module(module)
    raise AttributeError(names.left_out(module) or f"module {package!r} has no attribute {name!r}")
