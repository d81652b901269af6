"""What the source shows of a mask's dtype, and the edits that make the mask bool."""

import ast
from collections.abc import Iterator

from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Edit
from apex_compat.migrate.source import Source

__all__ = ["conversions", "is_byte", "is_inverted"]

_GIVE_BOOL = {"bool", "eq", "ge", "gt", "isfinite", "isinf", "isnan", "le", "lt", "ne"}
_GIVE_BOOL |= {"logical_and", "logical_not", "logical_or", "logical_xor"}
_KEEP_DTYPE = {"clone", "contiguous", "cpu", "cuda", "detach", "expand", "expand_as", "permute"}
_KEEP_DTYPE |= {"repeat", "reshape", "squeeze", "t", "transpose", "unsqueeze", "view"}


def conversions(source: Source, mask: ast.expr, at: ast.AST) -> Iterator[Edit]:
    """Convert ``mask``, a part of the node ``at``, unless it is plainly bool.

    ``~`` on uint8 used to be a logical not, and is now bitwise, so the conversion goes inside it.
    """
    if is_inverted(mask):
        for operand in _operands(mask):
            yield from conversions(source, operand, at)
        return
    values = scopes.values_of(source, mask, at) if isinstance(mask, ast.Name) else [mask]
    # After `mask = ~mask` on uint8 every element is nonzero. Converting that would hide the error.
    if any(map(is_inverted, values)) or all(map(_is_bool, values)):
        return
    # TorchScript has no Tensor.bool, and Tensor.to takes three times as long to do nothing.
    has_torch = scopes.dotted_name(source, ast.Name("torch"), at=at) == "torch"
    conversion = ".type(torch.bool)" if has_torch else ".ne(0)"
    if isinstance(mask, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        yield source.insert_after(mask, conversion)
    else:
        yield Edit(source.start(mask), source.start(mask), "(")
        yield source.insert_after(mask, ")" + conversion)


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
            values = scopes.values_of(source, node, at)
            return depth > 0 and all(is_byte(source, value, at, depth - 1) for value in values)
        case ast.Call(func=ast.Attribute(attr="byte" | "ByteTensor")):
            return True
        case ast.Call() if "torch.uint8" in map(ast.unparse, _arguments(node)):
            return True
    return any(is_byte(source, operand, at, depth) for operand in _operands(node))


def _is_bool(node: ast.expr | None) -> bool:
    match node:
        case ast.Compare() | ast.Constant():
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
