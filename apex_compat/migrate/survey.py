"""The rules of ``doctor PATH``. They edit nothing, and each of their findings has a kind."""

import ast
import re
from collections.abc import Iterator

from apex_compat._catalog import hints
from apex_compat._catalog.behaviours import CHANGES, CURES, KEYWORDS
from apex_compat._catalog.libraries import LIBRARIES, Library
from apex_compat._catalog.removed import EMPTIED_MODULES, MEMBERS, REMOVED, REMOVED_MODULES
from apex_compat.migrate import installed, scopes
from apex_compat.migrate.edits import Edit, Finding, Kind
from apex_compat.migrate.rule import Results, Rule, rule
from apex_compat.migrate.rules import IMPORT_RULES
from apex_compat.migrate.rules.apex_imports import apex_imports
from apex_compat.migrate.rules.extension_imports import extension_imports
from apex_compat.migrate.rules.local_rank import local_rank
from apex_compat.migrate.rules.torch_load import torch_load
from apex_compat.migrate.rules.unsupported_names import unsupported_names
from apex_compat.migrate.source import Source

__all__ = ["SURVEY"]

_TELLING = re.compile(r"\._sync_params|\.(itemset|tostring|check_forward_hidden)$")
#: A method's owner does not show in the source, so only those with a telling name are looked for.
_METHODS = {
    word: name for name in MEMBERS if (word := name.rpartition(".")[2]) not in ("fft", "next")
}
_METHODS |= {name.rpartition(".")[2]: name for name in hints.NAMES if _TELLING.search(name)}
_GUARD = re.compile(r"(?i)type_checking|version|hasattr|ancient|is_available|\bPY[23]|torch_?1")
_HINTED = {name[:-2].partition("(")[2] for name in hints.NAMES if "(" in name}
_DOCSTRING = re.compile("\"\"\"|'''")
_CAUGHT = re.compile(r"\b(ImportError|ModuleNotFoundError|AttributeError|(Base)?Exception)\b")


@rule(r"(?m)^", ast.Import, ast.ImportFrom, ast.Attribute)
def names(source: Source, node: ast.Import | ast.ImportFrom | ast.Attribute) -> Results:
    if isinstance(node, ast.Attribute):
        used = _through_attribute(source, node)
    else:
        used = scopes.imported_names(node)
    for name in used:
        if found := _about(source, name.removesuffix(".*")):
            kind, message = found
            if kind == Kind.RESTORED or not _is_guarded(source, node):
                yield Finding(source.start(node), message, kind)


def _through_attribute(source: Source, node: ast.Attribute) -> list[str]:
    """The whole chain of attributes that ends here."""
    if not isinstance(node.ctx, ast.Load) or isinstance(source.parent(node), ast.Attribute):
        return []
    name = scopes.dotted_name(source, node)
    if not name and node.attr in _METHODS and f"def {node.attr}(" not in source.text:
        call = source.parent(node)  # ElementTree's tostring takes an argument, and an array's none
        name = (
            None if node.attr == "tostring" and getattr(call, "args", True) else _METHODS[node.attr]
        )
    return [name] if name else []


def _about(source: Source, name: str) -> tuple[str, str] | None:
    parts = name.split(".")
    for start in (".".join(parts[:end]) for end in range(len(parts), 0, -1)):
        for library in LIBRARIES:
            if start in library.gone.split() and installed.is_too_new(library, start, source.path):
                return _of_library(library, f"{start} is gone from {library.name}")
        row = REMOVED.get(start) or MEMBERS.get(start)
        if row or start in REMOVED_MODULES or start in hints.NAMES:
            if not installed.is_missing(start, source.path):
                return None
            if start in hints.NAMES:
                return Kind.EDIT, f"{start} was removed: {hints.NAMES[start]}"
            if row or start == name or REMOVED_MODULES[start]:
                return Kind.RESTORED, start
    if missing := installed.first_missing(name, source.path):
        module, _, word = missing.rpartition(".")
        if module in EMPTIED_MODULES and not installed.is_missing(f"numpy.{word}", source.path):
            return Kind.RESTORED, missing
        return Kind.EDIT, f"{missing} does not exist in the {parts[0]} that is installed"
    return None


def _of_library(library: Library, what: str) -> tuple[str, str]:
    return Kind.EDIT if library.edit else Kind.LIBRARY, f"{what}: {library.fix}"


def _is_guarded(source: Source, node: ast.AST) -> bool:
    """Whether the script copes with the name's absence, by a ``try`` or a test of the version."""
    child = node
    for parent in source.ancestors(node):
        if isinstance(parent, ast.If | ast.IfExp) and _GUARD.search(ast.unparse(parent.test)):
            return True
        if isinstance(parent, ast.Try) and child not in (*parent.orelse, *parent.finalbody):
            handlers = [h for h in parent.handlers if not isinstance(h.body[-1], ast.Raise)]
            if any(not h.type or _CAUGHT.search(ast.unparse(h.type)) for h in handlers):
                return True
        child = parent
    return False


@rule("|".join(rf"\b{old}\s*=" for old in [*(row.old for row in KEYWORDS), *_HINTED]), ast.Call)
def keywords(source: Source, call: ast.Call) -> Results:
    name = (scopes.dotted_name(source, call.func) or "").replace("save_image", "make_grid")
    package, function = name.partition(".")[0], name.rpartition(".")[2]
    for keyword in call.keywords:
        advice = hints.NAMES.get(gone := f"{name}({keyword.arg}=)")
        if advice and installed.lacks_keyword(name, str(keyword.arg)):
            yield Finding(source.start(keyword), f"{gone} was removed: {advice}", Kind.EDIT)
    for row in KEYWORDS:
        targets = (target.removesuffix(".__init__").split(".") for target in row.targets)
        if any((parts[0], parts[-1]) == (package, function) for parts in targets):
            for keyword in (each for each in call.keywords if each.arg == row.old):
                yield Finding(source.start(keyword), f"the keyword {row.old}=", Kind.RESTORED)


@rule(r"\bFunction\)", ast.ClassDef)
def function_instances(source: Source, node: ast.ClassDef) -> Results:
    bases = [scopes.dotted_name(source, base, at=node) or "" for base in node.bases]
    methods = (item for item in node.body if isinstance(item, ast.FunctionDef))
    is_ordinary = any(item.name == "forward" and not item.decorator_list for item in methods)
    if is_ordinary and any(base.startswith("torch.autograd.") for base in bases):
        (what,) = (cure.what for cure in CURES if cure.function.endswith(".function_instances"))
        yield Finding(source.start(node), what, Kind.RESTORED)


@rule(r"\A", ast.Module)
def patterns(source: Source, module: ast.Module) -> Results:
    text = source.text.replace("\r", "\n")
    for node in source.near(_DOCSTRING):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            text = text[: source.start(node)].ljust(source.end(node)) + text[source.end(node) :]
    for pattern, kind, message in _patterns(source):
        for match in re.finditer(pattern, text):
            offset = match.end() - 1
            if "#" not in text[text.rfind("\n", 0, offset) + 1 : offset]:
                yield Finding(offset, message, kind)


def _patterns(source: Source) -> Iterator[tuple[str, str, str]]:
    for cure in (cure for cure in CURES if cure.pattern):
        yield cure.pattern, Kind.RESTORED, cure.what
    for change in (change for change in CHANGES if change.pattern):
        release = ".".join(map(str, change.until))
        yield change.pattern, Kind.OPTION, f"with --as-torch {release} or earlier, {change.what}"
    for error in (error for error in hints.ERRORS if error.pattern):
        yield error.pattern, Kind.EDIT, f"{error.cause}. {error.fix}"
    for library in (library for library in LIBRARIES if library.pattern):
        is_used = library.module in source.text or re.search(r"\bplt\b", source.text)
        if is_used and installed.is_too_new(library, library.module, source.path):
            what = f"this call is written for an earlier {library.name}"
            yield library.pattern, *_of_library(library, what)


def _listed(original: Rule, edited: str, found: str = Kind.EDIT, message: str = "") -> Rule:
    """A rule of ``migrate``. What it would edit, ``run`` restores, and ``edited`` says what."""

    def visit(source: Source, node: ast.AST) -> Results:
        for result in original.visit(source, node):
            if isinstance(result, Edit) and "import as_mask" not in result.text:
                is_whole_file = isinstance(node, ast.Module)
                yield Finding(
                    result.start if is_whole_file else source.start(node), edited, Kind.RESTORED
                )
            elif isinstance(result, Finding) and not _is_guarded(source, node):
                yield Finding(result.offset, message or result.message, found)

    return original._replace(visit=visit)


SURVEY = (
    names,
    keywords,
    function_instances,
    patterns,
    *(_listed(each, each.on_import) for each in IMPORT_RULES),
    _listed(apex_imports, "apex, as apex_compat"),
    _listed(extension_imports, "this extension, as a stand-in that needs no build"),
    _listed(local_rank, "--local_rank"),
    _listed(unsupported_names, ""),
    _listed(
        torch_load,
        "",
        Kind.OPTION,
        "if this file holds objects, and an earlier run or someone else saved it: --trust PATH",
    ),
)
