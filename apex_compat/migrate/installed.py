"""What the packages that are installed here still have. None of the user's code is imported."""

import functools
import importlib
import importlib.metadata
import inspect
import pkgutil
import re
import sys
import warnings
from pathlib import Path
from types import ModuleType

from apex_compat._catalog._torch_private import only_raises
from apex_compat._catalog.libraries import Library
from apex_compat.migrate.neighbours import module_beside

__all__ = ["first_missing", "is_missing", "is_too_new", "lacks_keyword"]

_CHECKED = ("numpy", "torch", "torchvision")
#: Their attributes are made on demand, or importing them runs a program.
_NOT_WALKED = re.compile(r"torch\.(ops|classes|_)|.*\.(__\w+__|f2py|setup)\b")


def is_missing(name: str, path: Path | None) -> bool:
    """For a name of the catalog. One whose package is not installed is taken to be missing."""
    package = name.partition(".")[0]
    return not module_beside(path, package) and _walk(name) is not None


def first_missing(name: str, path: Path | None) -> str | None:
    """The part of a name in numpy, torch or torchvision that the installed release lacks."""
    package = name.partition(".")[0]
    if package not in _CHECKED or _NOT_WALKED.match(name) or module_beside(path, package):
        return None
    missing = _walk(name, into_classes=False)
    return missing if missing != package else None


def lacks_keyword(name: str, keyword: str) -> bool:
    try:
        return keyword not in inspect.signature(pkgutil.resolve_name(name)).parameters
    except (ImportError, AttributeError, TypeError, ValueError):
        return True


@functools.cache
def _walk(name: str, into_classes: bool = True) -> str | None:
    """The shortest start of the name that does not resolve."""
    value: object = None
    parts = name.split(".")
    for end, part in enumerate(parts, 1):
        # A function may hide the module of its name, as torchvision's alexnet does.
        start, owners = ".".join(parts[:end]), [sys.modules.get(".".join(parts[: end - 1])), value]
        if end > 1 and not into_classes and not any(isinstance(o, ModuleType) for o in owners):
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = [getattr(o, part) for o in owners if o is not None and hasattr(o, part)]
            try:
                value = found[0] if found else importlib.import_module(start)
            except ImportError as error:
                return start if start.startswith(error.name or start) else None
        if only_raises(value):
            return start
    return None


def is_too_new(library: Library, name: str, path: Path | None) -> bool:
    """Whether the copy that the script would import lacks that name, or none is installed."""
    if own := module_beside(path, library.module):
        word = name.rpartition(".")[2]
        files = [*own.parent.rglob("*.py")] if own.name == "__init__.py" else [own]
        return not any(word in file.parts or word.encode() in _text(file) for file in files)
    try:
        version = importlib.metadata.version(library.name)
    except importlib.metadata.PackageNotFoundError:
        return True
    return _numbers(version) >= _numbers(library.since)


def _text(file: Path) -> bytes:
    try:
        return file.stem.encode() + b" " + file.read_bytes()
    except OSError:
        return b""


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:2]))
