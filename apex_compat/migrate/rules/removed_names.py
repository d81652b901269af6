"""``np.float``, ``collections.Iterable``, ``torch.qr`` and the other removed names."""

import ast
import re

from apex_compat._catalog.removed import REMOVED, Removed
from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.rule import Results, argument, rule
from apex_compat.migrate.source import Source

__all__ = ["removed_names"]

_WORDS = {name.rpartition(".")[2] for name in REMOVED}
#: These are on too many lines to be looked at, except after their module's name.
_COMMON = {"Conv2d", "BatchNorm2d", "ConvTranspose2d", "load", "save", "scale", "trace", "wait"}
_ENDINGS = [name.split(".")[-2:] for name in REMOVED]
_AFTER_MODULE = [rf"(?<={module}\.){word}" for module, word in _ENDINGS if word in _COMMON]
_ATTRIBUTES = "|".join([*sorted(_WORDS - _COMMON), *_AFTER_MODULE])
#: Functions whose call with a single argument means the same in ``torch.linalg``.
_SAME_IN_LINALG = ("torch.cholesky", "torch.matrix_rank", "torch.qr")


# `x.float()` and `x.long()` are on most lines of a model, and are never numpy's.
@rule(rf"\.\s*(?:{_ATTRIBUTES})\b(?!(?<=float|.long|.bool|..int)\(\))", ast.Attribute)
def removed_names(source: Source, node: ast.Attribute) -> Results:
    if not isinstance(node.ctx, ast.Load) or node.attr not in _WORDS:
        return
    name = scopes.dotted_name(source, node) or ""
    removed = REMOVED.get(name)
    if not removed or not removed.reported:
        return
    if removed.advice:
        edits = _simple_call(source, node, name)
    else:
        edits = _substitute(source, node, name, removed)
    yield from edits
    if not edits:
        yield Finding(source.start(node), f"{name} was removed: {removed.fix}")


def _substitute(source: Source, node: ast.Attribute, name: str, removed: Removed) -> list[Edit]:
    if removed.module == name.rpartition(".")[0]:
        return [source.rename(node, removed.value.rpartition(".")[2])]
    if not removed.module:
        builtins = re.findall(r"(?<![-\w])\w+", removed.value)
        if any(scopes.is_bound(source, builtin, node) for builtin in builtins):
            return []
        return [source.replace(node, removed.value)]
    imports = _import(source, removed.module, node)
    return [] if imports is None else [source.replace(node, removed.value), *imports]


def _import(source: Source, module: str, node: ast.Attribute) -> list[Edit] | None:
    """The edits that make ``module`` available at ``node``, or None if its name is taken."""
    top = module.partition(".")[0]
    binders = scopes.bindings(source, top, node)
    aliases = [b for b in binders if isinstance(b, ast.alias)]
    if len(aliases) < len(binders) or any(scopes.imported_as(source, a) != top for a in aliases):
        return None
    if any(alias.name == module for alias in aliases):
        return []
    # The new import goes wherever the module that it replaces was imported.
    root = next(n for n in ast.walk(node) if isinstance(n, ast.Name))
    statements = [source.parent(b) for b in scopes.bindings(source, root.id, node)]
    return [
        Edit(source.start(s), source.start(s), f"import {module}{source.separator(s)}")
        for s in statements
        if isinstance(s, ast.Import | ast.ImportFrom)
    ]


def _simple_call(source: Source, node: ast.Attribute, name: str) -> list[Edit]:
    """Rewrite the uses that mean the same with the successor of a function."""
    call = source.parent(node)
    if not isinstance(call, ast.Call) or call.func is not node or not call.args:
        return []
    if isinstance(call.args[0], ast.Starred):
        return []
    options = [*call.args[1:], *call.keywords]
    if name in _SAME_IN_LINALG and not options:
        return [source.rename(node, f"linalg.{node.attr}")]
    if name == "torch.symeig" and len(options) == 1 and source.is_bare(options[0]):
        match argument(call, 1, "eigenvectors"):
            case ast.Constant(value=True):
                return [source.rename(node, "linalg.eigh"), source.replace(options[0], 'UPLO="U"')]
    if name == "inspect.getargspec":
        match source.parent(call):
            case (
                ast.Attribute(attr="args" | "varargs" | "defaults")
                | ast.Subscript(slice=ast.Constant(value=0 | 1 | 2 | 3))
            ):
                return [source.rename(node, "getfullargspec")]
    return []
