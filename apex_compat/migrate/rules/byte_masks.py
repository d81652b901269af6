"""uint8 masks, which ``masked_fill`` and its kin now refuse.

The source does not show a mask's dtype, so every mask that is not plainly bool is converted.
Converting a bool mask returns it as it is.
"""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Edit
from apex_compat.migrate.rule import Results, argument, method_name, rule
from apex_compat.migrate.source import Source

__all__ = ["byte_masks"]

_MASKED = ("masked_fill", "masked_fill_", "masked_scatter", "masked_scatter_", "masked_select")
_GIVE_BOOL = {"bool", "eq", "ge", "gt", "isfinite", "isinf", "isnan", "le", "lt", "ne"}
_GIVE_BOOL |= {"logical_and", "logical_not", "logical_or", "logical_xor"}
_KEEP_DTYPE = {"contiguous", "cuda", "expand", "expand_as", "permute", "repeat", "reshape"}
_KEEP_DTYPE |= {"squeeze", "transpose", "unsqueeze", "view"}
_OTHER_FRAMEWORKS = ("paddle", "mindspore", "oneflow", "jittor")


@rule(r"masked_(?:fill|scatter|select)", ast.Call, on_import="masks are converted to bool")
def byte_masks(source: Source, call: ast.Call) -> Results:
    if method_name(call) not in _MASKED:
        return
    if any(scopes.is_bound(source, name, call) for name in _OTHER_FRAMEWORKS):
        return
    owner = (scopes.dotted_name(source, call.func) or "").rpartition(".")[0]
    is_function = owner in ("torch", "torch.Tensor")
    # A function of another module, or a method of the user's own, has its own rules.
    expected = 1 if method_name(call) == "masked_select" else 2
    is_method = len(call.args) + len(call.keywords) == expected
    if not is_function and (not is_method or f"def {method_name(call)}(" in source.text):
        return
    mask = argument(call, int(is_function), "mask")
    # `~` on uint8 used to be a logical not, and is now bitwise, so the conversion goes inside it.
    while isinstance(mask, ast.UnaryOp) and isinstance(mask.op, ast.Invert):
        mask = mask.operand
    if mask is None or _needs_no_conversion(source, mask, call):
        return
    # TorchScript has no Tensor.bool, and Tensor.to takes three times as long to do nothing.
    has_torch = scopes.dotted_name(source, ast.Name("torch"), at=call) == "torch"
    conversion = ".type(torch.bool)" if has_torch else ".bool()"
    if isinstance(mask, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        yield source.insert_after(mask, conversion)
    else:
        yield Edit(source.start(mask), source.start(mask), "(")
        yield source.insert_after(mask, ")" + conversion)


def _needs_no_conversion(source: Source, mask: ast.expr, call: ast.Call) -> bool:
    if not isinstance(mask, ast.Name):
        return _is_bool(mask)
    values = scopes.values_of(source, mask, call)
    # After `mask = ~mask` on uint8 every element is nonzero. Converting that would hide the error.
    inverted = any(isinstance(v, ast.UnaryOp) and isinstance(v.op, ast.Invert) for v in values)
    return inverted or all(map(_is_bool, values))


def _is_bool(node: ast.expr | None) -> bool:
    match node:
        case ast.Compare() | ast.Constant():
            return True
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr() | ast.BitXor()):
            return _is_bool(node.left) and _is_bool(node.right)
        case ast.Subscript(value=inner) | ast.UnaryOp(op=ast.Invert(), operand=inner):
            return _is_bool(inner)
        case ast.Call(func=ast.Attribute(attr=method, value=inner)):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            if any(isinstance(a, ast.Attribute) and a.attr == "bool" for a in arguments):
                return True
            return method in _GIVE_BOOL or (method in _KEEP_DTYPE and _is_bool(inner))
    return False
