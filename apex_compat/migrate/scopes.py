"""What a name in the source stands for: an import, a local value, or a builtin."""

import ast
from collections.abc import Callable

from apex_compat.migrate.source import Source

__all__ = [
    "about_values",
    "base_class",
    "bindings",
    "dotted_name",
    "imported_as",
    "imported_names",
    "is_bound",
    "uses",
    "values_of",
]

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)


def _scope_of(source: Source, node: ast.AST) -> ast.AST:
    return next(parent for parent in source.ancestors(node) if isinstance(parent, _SCOPES))


def bindings(source: Source, name: str, at: ast.AST) -> list[ast.AST]:
    """The nodes that bind ``name`` in the innermost scope that ``at`` can see it in."""
    by_scope = source.once(("binders", name), lambda: _by_scope(source, name))
    scopes = [parent for parent in source.ancestors(at) if isinstance(parent, _SCOPES)]
    for depth, scope in enumerate(scopes):
        if scope in by_scope and not (depth and isinstance(scope, ast.ClassDef)):
            return by_scope[scope]
    return by_scope[None]


def _by_scope(source: Source, name: str) -> dict[ast.AST | None, list[ast.AST]]:
    """Under None are those that a function binds for the whole module, with ``global``."""
    found: dict[ast.AST | None, list[ast.AST]] = {}
    for node in source.binders(name):
        found.setdefault(_scope_of(source, node), []).append(node)
    shared = (nodes for nodes in found.values() if _declared_global(source, nodes[0], name))
    return found | {None: [node for nodes in shared for node in nodes]}


def about_values(
    source: Source, name: ast.Name, at: ast.AST, question: Callable[[list[ast.expr | None]], bool]
) -> bool:
    """Ask a module-level function about `values_of` a name, once for each variable."""
    key = (question, id(bindings(source, name.id, at)))
    return source.once(key, lambda: question(values_of(source, name, at)))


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


def imported_names(node: ast.Import | ast.ImportFrom) -> list[str]:
    """The full dotted names that a statement imports. A relative import gives none."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [] if node.level else [f"{node.module}.{alias.name}" for alias in node.names]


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
    binders = bindings(source, root.id, at or node)
    meaning = source.once(("meaning", id(binders)), lambda: _meaning(source, binders))
    return meaning and ".".join([meaning, *attributes])


def _meaning(source: Source, binders: list[ast.AST]) -> str | None:
    meanings = {
        imported_as(source, binder) if isinstance(binder, ast.alias) else None
        for binder in binders
        if not isinstance(_assigned(source, binder), ast.Constant)
    }
    return meanings.pop() if len(meanings) == 1 else None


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


def uses(source: Source, name: str, at: ast.AST) -> list[ast.Name]:
    """Each occurrence of ``name`` in the scope around ``at``, and in the scopes inside it."""

    def by_scope() -> dict[ast.AST, list[ast.Name]]:
        found: dict[ast.AST, list[ast.Name]] = {}
        for node in (node for node in source.nodes_with(name) if isinstance(node, ast.Name)):
            for scope in (up for up in source.ancestors(node) if isinstance(up, _SCOPES)):
                found.setdefault(scope, []).append(node)
        return found

    return source.once(("uses", name), by_scope).get(_scope_of(source, at), [])


def _assigned(source: Source, binder: ast.AST) -> ast.expr | None:
    statement = source.parent(binder)
    match statement and source.parent(statement):
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            starred = any(isinstance(item, ast.Starred) for item in [*names, *values])
            pairs = () if starred else zip(names, values, strict=False)
            return next((value for name, value in pairs if name is binder), None)
    return statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
