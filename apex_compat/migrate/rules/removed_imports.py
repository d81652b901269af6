"""``from collections import Iterable``, ``from torch._six import inf`` and their kin."""

import ast
import re
from collections.abc import Iterable

from apex_compat._catalog.removed import REMOVED, REMOVED_MODULES, Removed
from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Finding
from apex_compat.migrate.rule import Results, rule
from apex_compat.migrate.source import Source

__all__ = ["removed_imports"]


_MODULES, _NAMES = ("|".join({name.rpartition(".")[part] for name in REMOVED}) for part in (0, 2))


@rule(
    rf"from[\s\\]+(?:{_MODULES})[\s\\]+import(?:.*[(\\]|.*\b(?:{_NAMES})\b)|_six"
    rf"|(?:from|import)\s+(?:{'|'.join(map(re.escape, REMOVED_MODULES))})\b",
    ast.ImportFrom,
    ast.Import,
)
def removed_imports(source: Source, node: ast.ImportFrom | ast.Import) -> Results:
    if isinstance(node, ast.ImportFrom) and (node.level or _in_fallback(source, node)):
        return
    package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    moved: dict[ast.alias, str] = {}
    for alias in node.names:
        name = package + alias.name
        removed = REMOVED.get(name)
        if name == "torch._six" and _only_rewritable_uses(source, alias):
            moved[alias] = "" if package or alias.asname else "import torch"
        elif removed and removed.reported and not removed.advice:
            moved[alias] = _statement(removed, alias.asname or alias.name)
        elif removed and removed.reported:
            yield Finding(source.start(alias), f"{name} was removed: {removed.fix}")
        elif name == "torch._six" or package == "torch._six.":
            yield Finding(source.start(alias), "torch._six was removed: use the standard library")
        elif successor := REMOVED_MODULES.get(package[:-1] or name):
            message = f"{package[:-1] or name} was removed: import it from {successor}"
            yield Finding(source.start(alias), message)
    if moved:
        yield from _split(source, node, moved)


def _in_fallback(source: Source, node: ast.ImportFrom) -> bool:
    """Whether the code already copes, by trying the new place first or by catching the failure."""
    for parent in source.ancestors(node):
        if isinstance(parent, ast.Try):
            imports = (n for n in ast.walk(parent) if isinstance(n, ast.ImportFrom))
            return node.module == "collections" and any(
                statement.module == "collections.abc" for statement in imports
            )
    return False


def _only_rewritable_uses(source: Source, alias: ast.alias) -> bool:
    """Whether `removed_names` leaves nothing that needs the module ``torch._six``."""
    name = alias.asname or "_six"
    for node in source.mentions(name):
        if getattr(node, "id", None) == name or getattr(node, "attr", None) == name:
            removed = REMOVED.get(scopes.dotted_name(source, source.parent(node) or node) or "")
            if not removed or removed.advice:
                return False
    return True


def _statement(removed: Removed, name: str) -> str:
    if not removed.module:
        return "" if name == removed.value else f"{name} = {removed.value}"
    if removed.value == removed.module:
        return f"import {removed.module}" + ("" if name == removed.module else f" as {name}")
    new = removed.value.rpartition(".")[2]
    return f"from {removed.module} import {new}" + ("" if name == new else f" as {name}")


def _split(
    source: Source, node: ast.ImportFrom | ast.Import, moved: dict[ast.alias, str]
) -> Results:
    separator = source.separator(node)
    statements = _merged(filter(None, moved.values()))
    if len(moved) == len(node.names):
        yield source.replace(node, separator.join(statements) or "pass")
        return
    yield from source.remove_items(node.names, moved)
    yield source.insert_after(node, "".join(separator + statement for statement in statements))


def _merged(statements: Iterable[str]) -> list[str]:
    """Join the statements that import from one module."""
    groups: dict[str, list[str]] = {}
    for statement in statements:
        head, keyword, names = statement.partition(" import ")
        groups.setdefault(head + keyword, []).append(names)
    return [head + ", ".join(filter(None, names)) for head, names in groups.items()]
