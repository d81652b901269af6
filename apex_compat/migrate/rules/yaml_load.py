"""``yaml.load(file)``, for which PyYAML 6 demands a loader. In version 5 it meant ``full_load``."""

import ast

from apex_compat.migrate import scopes
from apex_compat.migrate.rule import Results, argument, rule
from apex_compat.migrate.source import Source

__all__ = ["yaml_load"]


@rule(r"yaml\.load", ast.Call, on_import="yaml.load with no loader is read as yaml.full_load")
def yaml_load(source: Source, call: ast.Call) -> Results:
    if len(call.args) + len(call.keywords) != 1 or argument(call, 0, "stream") is None:
        return
    name = scopes.dotted_name(source, call.func)
    if name in ("yaml.load", "yaml.load_all") and isinstance(call.func, ast.Attribute):
        yield source.rename(call.func, f"full_{call.func.attr}")
