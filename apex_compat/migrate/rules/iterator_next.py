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
    name = iterator.id if isinstance(iterator, ast.Name) else None
    key = ("iter", id(scopes.bindings(source, name, call)) if name else ast.unparse(iterator))
    from_iter = source.once(key, lambda: _from_iter(_values(source, iterator, call)))
    suffix = source.text[source.end(iterator) : source.end(call)]
    if from_iter == {True} and suffix == ".next()":
        if not scopes.is_bound(source, "next", call):
            yield Edit(source.start(call), source.start(call), "next(")
            yield Edit(source.end(iterator), source.end(call), ")")
            return
    elif True not in from_iter and "iter" not in ast.unparse(iterator).lower():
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


def _from_iter(values: list[ast.expr | None]) -> set[bool]:
    return {_is_iter(value) for value in values if not isinstance(value, ast.Constant)}


def _is_iter(node: ast.expr | None) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="iter") | ast.Attribute(attr="__iter__")):
            return True
    return False
