"""Module names in strings: ``import_module("apex.amp")``, ``"apex" in sys.modules`` and kin."""

import ast
import re

from apex_compat._catalog import names
from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.neighbours import our_extension
from apex_compat.migrate.rule import Results, rule
from apex_compat.migrate.source import Source

__all__ = ["module_strings"]

_TAKE_A_MODULE = {
    "importlib.__import__",
    "importlib.find_loader",
    "importlib.import_module",
    "importlib.util.find_spec",
    "pkgutil.find_loader",
    "pytest.importorskip",
    "runpy.run_module",
    "sys.modules.get",
}
_TAKE_A_DISTRIBUTION = {
    "importlib.metadata.distribution",
    "importlib.metadata.metadata",
    "importlib.metadata.version",
    "importlib_metadata.version",
    "pkg_resources.get_distribution",
}


@rule(r"apex\b|_C['\"]|_cuda['\"]|dcn_v2['\"]|depthwise_conv3d['\"]|DWCONV_CUDA", ast.Constant)
def module_strings(source: Source, node: ast.Constant) -> Results:
    name = node.value
    if not isinstance(name, str):
        return
    parent = source.parent(node)
    if isinstance(parent, ast.JoinedStr | ast.BinOp):
        if name.startswith("apex.") and _user(source, parent) in _TAKE_A_MODULE:
            message = "this module name is computed: make it start with apex_compat"
            yield Finding(source.start(parent), message)
    elif user := _user(source, node):
        yield from _rewrite(source, node, name, user)
    elif "apex.parallel.multiproc" in name and not isinstance(parent, ast.Expr):
        message = "if this starts a process, launch apex_compat.parallel.multiproc instead"
        yield Finding(source.start(node), message)


def _user(source: Source, node: ast.AST) -> str | None:
    """The function that takes ``node`` as the name of a module, if any does."""
    parent = source.parent(node)
    if isinstance(parent, ast.keyword):
        parent = source.parent(parent)
    match parent:
        case ast.Call(func=ast.Name(id="__import__")):
            return "importlib.__import__"
        case ast.Call(func=function):
            called = scopes.dotted_name(source, function)
            return called if called in _TAKE_A_MODULE | _TAKE_A_DISTRIBUTION else None
        case (
            ast.Subscript(value=table, ctx=ast.Load())
            | ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[table])
        ):
            if isinstance(table, ast.Call) and isinstance(table.func, ast.Attribute):
                table = table.func.value  # sys.modules.keys()
            if scopes.dotted_name(source, table) == "sys.modules":
                return "sys.modules.get"
    return None


def _rewrite(source: Source, node: ast.Constant, name: str, user: str) -> Results:
    start = source.start(node)
    if message := names.left_out(name):
        yield Finding(start, message)
        return
    ours = names.to_compat(name)
    if not ours and name != "_ext" and user in _TAKE_A_MODULE:
        ours = our_extension(source.path, name)
        if ours and user == "importlib.__import__":
            # For a dotted name, __import__ returns the top package.
            yield Finding(start, f"use importlib.import_module({ours!r})")
            return
    if not ours:
        return
    plain = re.fullmatch(rf"[rRuU]?('''|\"\"\"|'|\")({re.escape(name)})\1", source.text_of(node))
    if plain:
        yield Edit(start + plain.start(2), start + plain.end(2), ours)
    else:
        yield Finding(start, f"change this module name to {ours!r}")
