"""uint8 masks, which ``masked_fill`` and its kin now refuse.

The source does not show a mask's dtype, so every mask that is not plainly bool goes through
`apex_compat.masks.as_mask`. That returns a bool mask as it is.
"""

import ast
import re

from apex_compat.migrate import masks, scopes
from apex_compat.migrate.edits import Edit
from apex_compat.migrate.rule import Results, argument, method_name, rule
from apex_compat.migrate.source import Source

__all__ = ["byte_masks"]

_MASKED = ("masked_fill", "masked_fill_", "masked_scatter", "masked_scatter_", "masked_select")
_OTHER_FRAMEWORKS = ("paddle", "mindspore", "oneflow", "jittor")
_ONE_MINUS = re.compile(r"1(?:\.0?)?[ \t]*-[ \t]*")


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
    own = f"def {method_name(call)}("
    if not is_function and (not is_method or source.once(own, lambda: own in source.text)):
        return
    mask = argument(call, int(is_function), "mask")
    if mask is None:
        return
    one_minus = _ONE_MINUS.match(source.text, source.start(mask))
    match mask:
        # Comparisons now give bool, which has no subtraction.
        case ast.BinOp(left=ast.Constant(), op=ast.Sub(), right=right) if one_minus:
            has_brackets = source.start(right) > one_minus.end()
            if has_brackets or not isinstance(right, ast.BinOp):
                yield Edit(*one_minus.span(), "~")
                mask = right
    yield from masks.conversions(source, mask, call)
