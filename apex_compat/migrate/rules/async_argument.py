"""``.cuda(async=True)``, a syntax error since Python 3.7."""

import ast

from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.rule import Results, method_name, rule
from apex_compat.migrate.source import ASYNC_STAND_IN, Source

__all__ = ["async_argument"]

_TENSOR_METHODS = ("copy_", "cuda", "to", "type")


@rule(
    r"async\s*=",
    ast.keyword,
    ast.arg,
    ast.Name,
    ast.Attribute,
    on_import="async= is read as non_blocking=",
)
def async_argument(
    source: Source, node: ast.keyword | ast.arg | ast.Name | ast.Attribute
) -> Results:
    name = getattr(node, "arg", None) or getattr(node, "id", None) or getattr(node, "attr", None)
    if name != ASYNC_STAND_IN or "async" not in source.text_of(node):
        return
    start = source.start(node)
    if isinstance(node, ast.keyword) and method_name(source.parent(node)) in _TENSOR_METHODS:
        yield Edit(start, start + len("async"), "non_blocking")
    else:
        yield Finding(start, "`async` has been a keyword since Python 3.7: choose another name")
