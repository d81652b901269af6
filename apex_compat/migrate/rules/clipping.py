"""Reports clipping of ``model.parameters()``, which misses the master gradients at O2."""

import ast
import re

from apex_compat.migrate.edits import Finding
from apex_compat.migrate.rule import Results, argument, method_name, rule
from apex_compat.migrate.source import Source

__all__ = ["clipping"]

_CLIPPERS = ("clip_grad_norm", "clip_grad_norm_", "clip_grad_value_")
_INITIALIZE = re.compile(r"initialize\s*\(")
_OPT_LEVEL_POSITION = 3


@rule(r"clip_grad_(?:norm|value)", ast.Call)
def clipping(source: Source, call: ast.Call) -> Results:
    if (method_name(call) or getattr(call.func, "id", None)) not in _CLIPPERS:
        return
    parameters = argument(call, 0, "parameters")
    if parameters is None or "parameters" not in map(method_name, ast.walk(parameters)):
        return
    if _may_have_masters(source) and not _other_branch_is_right(source, call):
        yield Finding(
            source.start(call),
            "at O2 this clips gradients that the optimizer does not use: "
            "clip amp.master_params(optimizer)",
        )


def _may_have_masters(source: Source) -> bool:
    if "apex" not in source.text:
        return False
    levels = [
        argument(node, _OPT_LEVEL_POSITION, "opt_level") or _default_level(node)
        for node in source.near(_INITIALIZE)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("initialize")
    ]
    if not levels:
        return "scale_loss" in source.text
    return any(not isinstance(v, ast.Constant) or v.value in ("O2", "O5", "02") for v in levels)


def _default_level(call: ast.Call) -> ast.expr | None:
    hidden = any(keyword.arg is None for keyword in call.keywords)
    return None if hidden else ast.Constant("O1")


def _other_branch_is_right(source: Source, call: ast.Call) -> bool:
    """``if fp16: clip(master_params) else: clip(model.parameters())`` is the documented way."""
    branch = next((p for p in source.ancestors(call) if isinstance(p, ast.If)), None)
    return bool(branch and branch.orelse and re.search("master_", source.text_of(branch)))
