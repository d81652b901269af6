"""``correct[:k].view(-1)``, which fails since comparisons began to keep their input's strides.

``reshape`` gives the same view wherever ``view`` worked, and a copy elsewhere. A write to that copy
would be lost, so a result that is written to keeps its ``view``. So does one that is handed to
other code, unless it is of a comparison.
"""

import ast
import re

from apex_compat.migrate import masks, scopes
from apex_compat.migrate.rule import Results, method_name, rule
from apex_compat.migrate.source import Source

__all__ = ["sliced_view"]

_GIVE_A_NEW_VALUE = frozenset("all any clone eq item max mean min ne size sum tolist".split())
#: Functions that leave their arguments as they are: torch's, and losses.
_ONLY_READS = re.compile(r"(?i)^(F|torch)\.|^(len|print)$|loss|criterion")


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
    is_slice = _is_slice(tensor)
    if isinstance(tensor, ast.Name):
        is_slice = scopes.about_values(source, tensor, call, _any_slice)
    if not is_slice:
        return
    root = tensor.value if isinstance(tensor, ast.Subscript) else tensor
    if not _may_be_written(source, call, unseen=not masks.is_bool(source, root, call)):
        yield source.rename(call.func, "reshape")


def _any_slice(values: list[ast.expr | None]) -> bool:
    return any(map(_is_slice, values))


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


def _may_be_written(source: Source, node: ast.AST, unseen: bool, follow_names: bool = True) -> bool:
    """Whether the value of ``node``, or of a chain that starts with it, may be changed in place.

    ``unseen`` is the answer for a value that goes where this file does not show what happens.
    """
    match parent := source.parent(node):
        case ast.Attribute(attr=name) if name in _GIVE_A_NEW_VALUE:
            return False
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
            return _may_be_written(source, parent, unseen, follow_names)
        case ast.Assign(targets=[ast.Name(id=name)]) if follow_names:
            key = ("written", unseen, id(scopes.bindings(source, name, node)))
            reads = (n for n in scopes.uses(source, name, node) if not _is_assigned(source, n))
            return source.once(
                key, lambda: any(_may_be_written(source, read, unseen, False) for read in reads)
            )
        case ast.Call(func=function):
            name = ast.unparse(function)
            return name.endswith("_") or (unseen and not _ONLY_READS.search(name))
        case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.Subscript() | ast.Expr():
            return False
    return unseen


def _is_assigned(source: Source, name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store) and not isinstance(source.parent(name), ast.AugAssign)
