"""What a name in the source stands for: an import, a local value, or a builtin."""

import ast
from collections.abc import Iterator

from apex_compat.migrate.source import Source

__all__ = ["base_class", "bindings", "dotted_name", "imported_as", "is_bound", "uses", "values_of"]

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)


def _scope_of(source: Source, node: ast.AST) -> ast.AST:
    return next(parent for parent in source.ancestors(node) if isinstance(parent, _SCOPES))


def bindings(source: Source, name: str, at: ast.AST) -> list[ast.AST]:
    """The nodes that bind ``name`` in the innermost scope that ``at`` can see it in."""
    everywhere = source.binders(name)
    scopes = [parent for parent in source.ancestors(at) if isinstance(parent, _SCOPES)]
    for depth, scope in enumerate(scopes):
        if depth and isinstance(scope, ast.ClassDef):
            continue
        if found := [node for node in everywhere if _scope_of(source, node) is scope]:
            return found
    # A function may import a name for the whole module, with `global`.
    return [node for node in everywhere if _declared_global(source, node, name)]


def _declared_global(source: Source, node: ast.AST, name: str) -> bool:
    body = getattr(_scope_of(source, node), "body", None)
    return isinstance(body, list) and any(
        isinstance(statement, ast.Global) and name in statement.names for statement in body
    )


def is_bound(source: Source, name: str, at: ast.AST) -> bool:
    return bool(bindings(source, name, at))


def imported_as(source: Source, alias: ast.alias) -> str:
    """The dotted name of what an alias binds. A relative one keeps its leading dots."""
    statement = source.parent(alias)
    if isinstance(statement, ast.ImportFrom):
        return "." * statement.level + ".".join(filter(None, [statement.module, alias.name]))
    return alias.name if alias.asname else alias.name.partition(".")[0]


def dotted_name(source: Source, node: ast.AST, at: ast.AST | None = None) -> str | None:
    """``numpy.random.rand`` for ``np.random.rand``, and None if it does not start at an import.

    A name that is also assigned a constant, as in ``except ImportError: amp = None``, still counts
    as the import. Names are looked up as ``at`` sees them, by default ``node`` itself.
    """
    root = node
    attributes: list[str] = []
    while isinstance(root, ast.Attribute):
        attributes.insert(0, root.attr)
        root = root.value
    if not isinstance(root, ast.Name):
        return None
    meanings = {
        imported_as(source, binder) if isinstance(binder, ast.alias) else None
        for binder in bindings(source, root.id, at or node)
        if not isinstance(_assigned(source, binder), ast.Constant)
    }
    meaning = meanings.pop() if len(meanings) == 1 else None
    return meaning and ".".join([meaning, *attributes])


def base_class(source: Source, node: ast.AST) -> str | None:
    """The dotted name of the base of the class around ``node``, if that class has only one."""
    owner = next((p for p in source.ancestors(node) if isinstance(p, ast.ClassDef)), None)
    if not owner or len(owner.bases) != 1:
        return None
    base = owner.bases[0]
    return dotted_name(source, base.value if isinstance(base, ast.Subscript) else base, at=owner)


def values_of(source: Source, name: ast.Name, at: ast.AST) -> list[ast.expr | None]:
    """Everything that is assigned to a name, with None for a value that cannot be seen."""
    return [_assigned(source, binder) for binder in bindings(source, name.id, at)] or [None]


def uses(source: Source, name: str, at: ast.AST) -> Iterator[ast.Name]:
    """Each occurrence of ``name`` in the scope around ``at``, and in the scopes inside it."""
    scope = _scope_of(source, at)
    for node in source.mentions(name):
        if isinstance(node, ast.Name) and node.id == name and scope in source.ancestors(node):
            yield node


def _assigned(source: Source, binder: ast.AST) -> ast.expr | None:
    statement = source.parent(binder)
    match statement and source.parent(statement):
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            starred = any(isinstance(item, ast.Starred) for item in [*names, *values])
            pairs = () if starred else zip(names, values, strict=False)
            return next((value for name, value in pairs if name is binder), None)
    return statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
