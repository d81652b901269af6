"""``iterator.next()``, which DataLoader's iterators no longer have.

Hand-written prefetchers often have only ``next``, so the value must be seen to come from ``iter``.
"""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.rule import Results, method_name, rule
from apex_compat.migrate.source import Source

__all__ = ["iterator_next"]


@rule(r"next\s*\(\s*\)", ast.Call)
def iterator_next(source: Source, call: ast.Call) -> Results:
    if method_name(call) != "next" or call.args or call.keywords:
        return
    assert isinstance(call.func, ast.Attribute)
    iterator = call.func.value
    values = [v for v in _values(source, iterator, call) if not isinstance(v, ast.Constant)]
    suffix = source.text[source.end(iterator) : source.end(call)]
    if values and all(map(_is_iter, values)) and suffix == ".next()":
        if not scopes.is_bound(source, "next", call):
            yield Edit(source.start(call), source.start(call), "next(")
            yield Edit(source.end(iterator), source.end(call), ")")
            return
    elif not any(map(_is_iter, values)) and "iter" not in ast.unparse(iterator).lower():
        return
    message = "if this is a DataLoader's iterator, its .next() was removed: use next(iterator)"
    yield Finding(source.start(call), message)


def _values(source: Source, node: ast.expr, call: ast.Call) -> list[ast.expr | None]:
    """What may have been assigned to a name or to an attribute such as ``self.batches``."""
    if isinstance(node, ast.Name):
        return scopes.values_of(source, node, call)
    if not isinstance(node, ast.Attribute):
        return [node]
    return [
        statement.value
        for statement in source.mentions(node.attr)
        if isinstance(statement, ast.Assign)
        and ast.unparse(node) in map(ast.unparse, statement.targets)
    ]


def _is_iter(node: ast.expr | None) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="iter") | ast.Attribute(attr="__iter__")):
            return True
    return False
