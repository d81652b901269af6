"""``super().__init__(data_source)`` in a Sampler, which used to ignore it and now refuses it."""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.rule import Results, method_name, rule
from apex_compat.migrate.source import Source

__all__ = ["sampler_init"]

_SAMPLER = ("torch.utils.data.Sampler", "torch.utils.data.sampler.Sampler")


@rule(r"Sampler\b[^(\n]*\)\s*:", ast.ClassDef, on_import="Sampler's data_source is dropped")
def sampler_init(source: Source, node: ast.ClassDef) -> Results:
    bases = [base.value if isinstance(base, ast.Subscript) else base for base in node.bases]
    if len(bases) != 1 or scopes.dotted_name(source, bases[0], at=node) not in _SAMPLER:
        return
    for call in source.mentions("__init__"):
        if isinstance(call, ast.Call) and _is_super_init(call):
            owner = next((p for p in source.ancestors(call) if isinstance(p, ast.ClassDef)), None)
            arguments = [*call.args, *call.keywords]
            if owner is node and len(arguments) == 1 and _is_plain(source, call, arguments[0]):
                yield source.replace(arguments[0], "")


def _is_super_init(call: ast.Call) -> bool:
    return method_name(call) == "__init__" and ast.unparse(call.func).startswith("super(")


def _is_plain(source: Source, call: ast.Call, argument: ast.AST) -> bool:
    """Whether the argument is only a name or a constant, alone in the brackets."""
    value = argument.value if isinstance(argument, ast.keyword) else argument
    alone = source.text_of(call).endswith(f"__init__({source.text_of(argument)})")
    return alone and isinstance(value, ast.Name | ast.Attribute | ast.Constant)
