"""``super().__init__(data_source)`` in a Sampler, which used to ignore it and now refuses it."""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.rule import Results, is_super_init, rule
from apex_compat.migrate.source import Source

__all__ = ["sampler_init"]

_SAMPLER = ("torch.utils.data.Sampler", "torch.utils.data.sampler.Sampler")


@rule(r"Sampler\b[^(\n]*\)\s*:", ast.Module, on_import="Sampler's data_source is dropped")
def sampler_init(source: Source, module: ast.Module) -> Results:
    for call in source.mentions("__init__"):
        if not isinstance(call, ast.Call) or not is_super_init(call):
            continue
        arguments = [*call.args, *call.keywords]
        is_sampler = len(arguments) == 1 and scopes.base_class(source, call) in _SAMPLER
        if is_sampler and _is_plain(source, call, arguments[0]):
            yield source.replace(arguments[0], "")


def _is_plain(source: Source, call: ast.Call, argument: ast.AST) -> bool:
    """Whether the argument is only a name or a constant, alone in the brackets."""
    value = argument.value if isinstance(argument, ast.keyword) else argument
    alone = source.text_of(call).endswith(f"__init__({source.text_of(argument)})")
    return alone and isinstance(value, ast.Name | ast.Attribute | ast.Constant)
