"""What the source shows of a mask's dtype, and the edits that make the mask bool."""

import ast
import re
from collections.abc import Iterator

from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Edit
from apex_compat.migrate.source import Source

__all__ = ["conversions", "is_bool", "is_byte", "is_inverted"]

_FUNCTION, _IMPORT = "apex_compat.masks.as_mask", "from apex_compat.masks import as_mask"
_GIVE_BOOL = {"bool", "eq", "ge", "gt", "isfinite", "isinf", "isnan", "le", "lt", "ne"}
_GIVE_BOOL |= {"logical_and", "logical_not", "logical_or", "logical_xor"}
_KEEP_DTYPE = {"clone", "contiguous", "cpu", "cuda", "detach", "expand", "expand_as", "permute"}
_KEEP_DTYPE |= {"repeat", "reshape", "squeeze", "t", "transpose", "unsqueeze", "view"}


def conversions(source: Source, mask: ast.expr, at: ast.AST) -> Iterator[Edit]:
    """Pass ``mask``, a part of the node ``at``, through `as_mask` unless it is plainly bool.

    ``~`` on uint8 used to be a logical not, and is now bitwise, so the conversion goes inside it.
    Where the source does not show the ``~``, `as_mask` finds it by the mask's values, and raises.
    """
    if is_inverted(mask):
        for operand in _operands(mask):
            yield from conversions(source, operand, at)
    elif not is_bool(source, mask, at):
        function, *imports = _as_mask(source, at)
        brackets = isinstance(mask, ast.Tuple | ast.Yield | ast.GeneratorExp)
        yield Edit(source.start(mask), source.start(mask), function.text + "(" * (1 + brackets))
        yield source.insert_after(mask, ")" * (1 + brackets))
        yield from imports


def _as_mask(source: Source, at: ast.AST) -> list[Edit]:
    """How to name the function at ``at``, and the import that this needs.

    It follows the file's import of torch: scripts set OMP_NUM_THREADS before that one.
    """
    named = Edit(0, 0, "as_mask")
    if scopes.dotted_name(source, ast.Name("as_mask"), at) == _FUNCTION:
        return [named]
    anchor = source.once("anchor", lambda: _anchor(source))
    is_free = not source.once("as_mask", lambda: source.binders("as_mask"))
    if is_free and anchor and source.end(anchor) <= source.start(at):
        return [named, source.insert_after(anchor, source.separator(anchor) + _IMPORT)]
    return [Edit(0, 0, "__import__('apex_compat').masks.as_mask")]


def _anchor(source: Source) -> ast.stmt | None:
    imports = [node for node in source.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    of_torch = (node for node in imports if re.search(r"\btorch\b", source.text_of(node)))
    return next(of_torch, imports[-1] if imports else None)


def is_bool(source: Source, mask: ast.expr, at: ast.AST) -> bool:
    if isinstance(mask, ast.Name):
        return scopes.about_values(source, mask, at, _all_bool)
    return _is_bool(mask)


def _all_bool(values: list[ast.expr | None]) -> bool:
    return all(map(_is_bool, values))


def is_inverted(node: ast.expr | None) -> bool:
    """Whether a ``~`` in this expression would leave no zero in a uint8 mask."""
    match node:
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            return not isinstance(operand, ast.Constant)
        case ast.BinOp(op=ast.BitAnd()):
            return all(map(is_inverted, _operands(node)))
    return any(map(is_inverted, _operands(node)))


def is_byte(source: Source, node: ast.expr | None, at: ast.AST, depth: int = 3) -> bool:
    """Whether this is plainly a torch.uint8 tensor. Names are followed ``depth`` times."""
    match node:
        case ast.Name():
            key = ("byte", depth, id(scopes.bindings(source, node.id, at)))
            return depth > 0 and source.once(
                key,
                lambda: all(
                    is_byte(source, value, at, depth - 1)
                    for value in scopes.values_of(source, node, at)
                ),
            )
        case ast.Call(func=ast.Attribute(attr="byte" | "ByteTensor")):
            return True
        case ast.Call() if "torch.uint8" in map(ast.unparse, _arguments(node)):
            return True
    return any(is_byte(source, operand, at, depth) for operand in _operands(node))


def _is_bool(node: ast.expr | None) -> bool:
    match node:
        case ast.Compare() | ast.Constant():
            return True
        case ast.Call(func=ast.Name(id="as_mask") | ast.Attribute(attr="as_mask")):
            return True
        case ast.Call(func=ast.Attribute(attr=method)):
            dtypes = (getattr(argument, "attr", None) for argument in _arguments(node))
            if method in _GIVE_BOOL or "bool" in dtypes:
                return True
    operands = _operands(node)
    return bool(operands) and all(map(_is_bool, operands))


def _operands(node: ast.expr | None) -> list[ast.expr]:
    """The parts of an expression from which it takes its dtype, where that is known."""
    match node:
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr() | ast.BitXor()):
            return [node.left, node.right]
        case ast.Subscript(value=inner) | ast.UnaryOp(op=ast.Invert(), operand=inner):
            return [inner]
        case ast.Call(func=ast.Attribute(attr=method, value=inner)) if method in _KEEP_DTYPE:
            return [inner]
    return []


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]
