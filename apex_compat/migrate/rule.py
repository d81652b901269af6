"""The shape of a rewrite rule."""

import ast
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.source import Source

__all__ = ["Results", "Rule", "argument", "is_super_init", "method_name", "rule"]

Results = Iterable[Edit | Finding]


class Rule(NamedTuple):
    """Looks at the nodes of some types, on the lines where ``trigger`` matches."""

    visit: Callable[[Source, Any], Results]
    trigger: re.Pattern[str]
    nodes: tuple[type[ast.AST], ...]
    #: What to tell the user when ``run`` applies the rule to a module as it is imported. Only
    #: rules that have it are applied then, and they must keep every line where it is.
    on_import: str


def rule(
    trigger: str, *nodes: type[ast.AST], on_import: str = ""
) -> Callable[[Callable[[Source, Any], Results]], Rule]:
    """Make a `Rule` of a generator that takes the source and a node."""
    return lambda visit: Rule(visit, re.compile(trigger), nodes, on_import)


def method_name(call: ast.AST | None) -> str | None:
    """``name`` for a call of the form ``anything.name(...)``."""
    match call:
        case ast.Call(func=ast.Attribute(attr=name)):
            return name
    return None


def is_super_init(call: ast.Call) -> bool:
    return method_name(call) == "__init__" and ast.unparse(call.func).startswith("super(")


def argument(call: ast.Call, position: int, keyword: str) -> ast.expr | None:
    """An argument, however it was passed. None if it is absent or hidden by a ``*``."""
    if any(isinstance(value, ast.Starred) for value in call.args[: position + 1]):
        return None
    if position < len(call.args):
        return call.args[position]
    return next((item.value for item in call.keywords if item.arg == keyword), None)
