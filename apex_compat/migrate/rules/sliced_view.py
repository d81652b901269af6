"""``correct[:k].view(-1)``, which fails since comparisons began to keep their input's strides.

``reshape`` gives the same view wherever ``view`` worked, and a copy elsewhere. A write to that copy
would be lost, so a result that is written to keeps its ``view``.
"""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.rule import Results, method_name, rule
from apex_compat.migrate.source import Source

__all__ = ["sliced_view"]


@rule(
    r"view\s*\(\s*(?:1\s*,\s*)?-\s*1\s*,?\s*\)",
    ast.Call,
    on_import="view(-1) of a slice is read as reshape(-1)",
)
def sliced_view(source: Source, call: ast.Call) -> Results:
    if method_name(call) != "view" or call.keywords:
        return
    if [ast.unparse(size) for size in call.args] not in (["-1"], ["1", "-1"]):
        return
    assert isinstance(call.func, ast.Attribute)
    tensor = call.func.value
    values = scopes.values_of(source, tensor, call) if isinstance(tensor, ast.Name) else [tensor]
    if any(map(_is_slice, values)) and not _is_written(source, call):
        yield source.rename(call.func, "reshape")


def _is_slice(node: ast.expr | None) -> bool:
    match node:
        case ast.Subscript(slice=ast.Tuple(elts=indices)):
            return any(isinstance(index, ast.Slice) for index in indices)
        case ast.Subscript(slice=ast.Slice()):
            return True
        case ast.Call(func=ast.Attribute(attr="float" | "detach" | "cpu", value=inner)):
            return _is_slice(inner)
        case ast.Attribute(attr="data", value=inner):
            return _is_slice(inner)
    return False


def _is_written(source: Source, node: ast.AST, follow_names: bool = True) -> bool:
    """Whether the value of ``node``, or of a chain that starts with it, is changed in place."""
    match parent := source.parent(node):
        case ast.Attribute(attr="sum" | "mean" | "clone"):
            return False  # a new tensor from here on
        case ast.Attribute(attr=name) if name.endswith("_") and not name.endswith("__"):
            return True
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return parent.value is node
        case ast.AugAssign(target=target):
            return target is node
        case ast.keyword(arg="out"):
            return True
        case ast.Attribute(value=head) | ast.Subscript(value=head) | ast.Call(func=head) if (
            head is node
        ):
            return _is_written(source, parent, follow_names)
        case ast.Assign(targets=[ast.Name(id=name)]) if follow_names:
            return any(_is_written(source, use, False) for use in scopes.uses(source, name, node))
    return False
