"""``Adam(..., betas=(0, 0.9))``, as GANs have it. torch now demands that both are floats."""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.rule import Results, argument, rule
from apex_compat.migrate.source import Source

__all__ = ["integer_betas"]

_BETAS_POSITION = 2


@rule(r"AdamW?\s*\(", ast.Call, on_import="Adam's betas are read as floats")
def integer_betas(source: Source, call: ast.Call) -> Results:
    betas = argument(call, _BETAS_POSITION, "betas")
    if not isinstance(betas, ast.Tuple | ast.List):
        return
    if scopes.dotted_name(source, call.func) not in ("torch.optim.Adam", "torch.optim.AdamW"):
        return
    for beta in betas.elts:
        if source.text_of(beta) == "0":
            yield source.replace(beta, "0.0")
        elif isinstance(beta, ast.Name) and scopes.about_values(source, beta, call, _any_zero):
            yield source.replace(beta, f"float({beta.id})")


def _any_zero(values: list[ast.expr | None]) -> bool:
    return any(isinstance(node, ast.Constant) and repr(node.value) == "0" for node in values)
