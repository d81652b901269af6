"""The one hint that follows the traceback, when a script dies of an error that we know."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from apex_compat._catalog import hints
from apex_compat._catalog.libraries import LIBRARIES

__all__ = ["hint_for"]

#: Each gives an owner and a name. A worker's error reaches its parent as text only.
_MISSING = (
    r"module '(?P<owner>[\w.]+)' has no attribute '(?P<name>\w+)'",
    r"module (?P<owner>[\w.]+) has no attribute (?P<name>\w+)",
    r"cannot import name '(?P<name>\w+)' from '(?P<owner>[\w.]+)'",
    r"No module named '(?P<name>[\w.]+)'",
    r"`np\.(?P<name>\w+)` was removed",
    r"'(?:[\w.]+\.)?(?P<owner>\w+)' (?:object )?has no attribute '(?P<name>\w+)'",
    r"(?P<owner>[\w.]+?)(?:\.__init__)?\(\) got an unexpected keyword argument '(?P<keyword>\w+)'",
)


def hint_for(error: BaseException, as_torch: bool) -> str | None:
    """``as_torch`` says whether that option is on already."""
    text = str(error)
    if "apex_compat: " in text:
        return None  # it carries its own
    for name in _missing_names(error, text):
        for known, advice in hints.NAMES.items():
            if f".{known}".endswith(f".{name}") and ("." in name or known == name or "(" in name):
                return f"{known} was removed: {advice}"
        for library in LIBRARIES:
            if any(f"{name}.".startswith(f"{gone}.") for gone in library.gone.split()):
                return f"{name} is gone from {library.name}: {library.fix}"
    for library in LIBRARIES:
        if library.error and re.search(library.error, text):
            return f"this call is written for an earlier {library.name}: {library.fix}"
    for row in hints.ERRORS:
        if re.search(row.matches or re.escape(row.text), text) and not (row.as_torch and as_torch):
            return f"{row.cause}. If that is the cause: {row.fix[0].lower()}{row.fix[1:]}."
    return None


def _missing_names(error: BaseException, text: str) -> Iterator[str]:
    owner, attribute = getattr(error, "obj", None), getattr(error, "name", None)
    if isinstance(error, AttributeError) and owner is not None:
        yield from (f"{base.__name__}.{attribute}" for base in type(owner).__mro__)
    for pattern in _MISSING:
        for match in re.finditer(pattern, text):
            parts = match.groupdict()
            if "keyword" in parts:
                yield f"{parts['owner']}({parts['keyword']}=)"
            else:
                package = parts.get("owner") or "numpy" * pattern.startswith("`np")
                yield f"{package}.{parts['name']}".lstrip(".")
                yield from _of_bases(package, parts["name"])


def _of_bases(class_name: str, attribute: str) -> Iterator[str]:
    """``nn.Module`` raises an error that has only the name of the user's subclass."""
    pending: list[Any] = [getattr(sys.modules.get("torch.nn"), "Module", None)]
    while pending and pending[0]:
        each = pending.pop()
        pending += type.__subclasses__(each)
        if each.__name__ == class_name:
            yield from (f"{base.__name__}.{attribute}" for base in each.__mro__)
