"""Imports of ``amp_C``, DCNv2 and the other compiled extensions."""

import ast
import re
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from apex_compat._catalog.extensions import EXTENSIONS, STAND_INS, VENDORED, Extension
from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.neighbours import our_extension
from apex_compat.migrate.rule import Results, rule
from apex_compat.migrate.source import Source

__all__ = ["extension_imports"]

_FROM = re.compile(r"from[\s\\]*([.\w\s\\]+?)[\s\\]*\bimport\b")


@rule(
    "|".join([*(rf"{name}\b" for name in STAND_INS), r"utils\.ffi"]),
    ast.Import,
    ast.ImportFrom,
)
def extension_imports(source: Source, node: ast.Import | ast.ImportFrom) -> Results:
    if isinstance(node, ast.Import):
        yield from _plain(source, node)
    elif node.module == "torch.utils.ffi":
        message = "torch.utils.ffi was removed: port this extension to torch.utils.cpp_extension"
        yield Finding(source.start(node), message + _hint(source))
    elif ours := _replacement(source, node):
        yield _from(source, node, ours)
    else:
        yield from _out_of_a_package(source, node)


def _from(source: Source, node: ast.ImportFrom, ours: str) -> Edit:
    module = _FROM.match(source.text, source.start(node))
    assert module, "every `from` statement has this form"
    space = "" if source.text[module.start(1) - 1].isspace() else " "
    return Edit(module.start(1), module.end(1), space + ours)


def _statement(ours: str, bound: str) -> str:
    package, _, module = ours.rpartition(".")
    return f"from {package} import {module}{'' if bound == module else f' as {bound}'}"


def _hint(source: Source) -> str:
    return ". For DCNv2, use apex_compat.ops.dcn_v2" if "dcn_v2" in source.text else ""


def _replacement(source: Source, node: ast.ImportFrom) -> str | None:
    extension = None if node.level else EXTENSIONS.get((node.module or "").partition(".")[0])
    if not extension or (extension.vendored and "." in (node.module or "")):
        return _vendored(source, node)
    # A name that the original lacks means a fork, which ours cannot stand in for.
    forked = extension.defines and any(a.name not in (*extension.defines, "*") for a in node.names)
    return None if forked else _bare(source, node.module or "")


def _bare(source: Source, name: str) -> str | None:
    # Many projects call their own extension `_ext`, and it may not have been built yet.
    if name == "_ext" and not re.search(r"dcn_v2_(\w+_)?(for|back)ward", source.text):
        return None
    top, dot, part = name.partition(".")
    if top not in EXTENSIONS or (dot and part not in EXTENSIONS[top].parts):
        return None
    if not EXTENSIONS[top].shadows and _has_module(_folders(source.path, 1, ""), top):
        return None
    ours = our_extension(source.path, top)
    return ours and ours + dot + part


def _plain(source: Source, node: ast.Import) -> Results:
    for alias in node.names:
        package, _, last = alias.name.rpartition(".")
        bound = alias.asname or alias.name.partition(".")[0]
        if ours := _bare(source, alias.name):
            # `import a.b` binds a, and our packages import all their parts.
            ours = ours.removesuffix(f".{last}") if package and not alias.asname else ours
        elif row := _unbuilt(source, 0, package, last):
            if problem := _problem(row, alias.name, _used(source, bound) if alias.asname else None):
                yield Finding(source.start(node), problem)
                continue
            ours = row.ours
        else:
            continue
        if len(node.names) == 1:
            yield source.replace(node, _statement(ours, bound))
        else:
            yield source.replace(alias, f"{ours} as {bound}")


def _out_of_a_package(source: Source, node: ast.ImportFrom) -> Results:
    """``from package._C import nms``, and ``from package import _C``."""
    package, _, last = (node.module or "").rpartition(".")
    if row := _unbuilt(source, node.level, package, last):
        problem = _problem(row, last, {alias.name for alias in node.names} - {"*"})
        yield Finding(source.start(node), problem) if problem else _from(source, node, row.ours)
        return
    moved: dict[ast.AST, str] = {}
    for alias in node.names:
        if row := _unbuilt(source, node.level, node.module or "", alias.name):
            bound = alias.asname or alias.name
            if problem := _problem(row, alias.name, _used(source, bound)):
                yield Finding(source.start(node), problem)
            else:
                moved[alias] = _statement(row.ours, bound)
    separator = source.separator(node)
    if len(moved) == len(node.names):
        yield source.replace(node, separator.join(moved.values()))
    elif moved:
        # First, since importing the other names may well need the extension.
        start = source.start(node)
        yield Edit(start, start, "".join(line + separator for line in moved.values()))
        yield from source.remove_items(node.names, moved)


def _unbuilt(source: Source, level: int, package: str, name: str) -> Extension | None:
    """The row of an extension that belongs in this package, unless the package has that module."""
    row = STAND_INS.get(name)
    if not (row and row.home and (level or package)) or package.startswith("apex_compat"):
        return None
    folders = _folders(source.path, level, package)
    if _has_module(folders, name):
        return None
    # `from .module import deform_conv_cuda` names an object of that module.
    if any(folder.with_name(f"{folder.name}.py").is_file() for folder in folders if folder.name):
        return None
    return row if row.home.is_in(package or folders[0].name, folders) else None


def _has_module(folders: list[Path], name: str) -> bool:
    endings = [".py", "/__init__.py", *EXTENSION_SUFFIXES]
    return any((folder / f"{name}{ending}").is_file() for folder in folders for ending in endings)


def _folders(path: Path | None, level: int, package: str) -> list[Path]:
    """Where a package may be. An absolute name is looked for from each folder above the file."""
    parents = [*(path or Path("script.py")).absolute().parents]
    roots = parents[min(level, len(parents)) - 1 :][:1] if level else parents
    return [root.joinpath(*package.split(".")) for root in roots]


def _used(source: Source, bound: str) -> set[str]:
    """The attributes that the file reads from the name ``bound``."""
    attributes = (node for node in source.mentions(bound) if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if getattr(node.value, "id", None) == bound}


def _problem(row: Extension, name: str, used: set[str] | None) -> str | None:
    """Why an import must stay. ``used`` is None for ``import package._C``, with no ``as``."""
    if used is None:
        return f"{name} is not built: use {row.ours} in its place"
    added = sorted(n for n in used - {*row.functions} if row.functions and not n.startswith("__"))
    if not added:
        return None
    return (
        f"{row.ours} stands in for {name}, but lacks {', '.join(added)}, which this fork added: "
        "write that in torch and migrate again, or keep using `apex-compat run`"
    )


def _vendored(source: Source, node: ast.ImportFrom) -> str | None:
    """Our module for ``from .DCNv2.dcn_v2 import DCN``, if it has all that is imported."""
    *packages, module = (node.module or "").split(".")
    extension = VENDORED.get(module)
    if not extension or packages[:1] == ["apex_compat"]:
        return None
    if any(alias.name not in extension.defines for alias in node.names):
        return None
    # PyTorch 0.4's copy names DCNPooling's weights differently, so it keeps its own class.
    copy = _relative_file(source.path, node)
    if copy and copy.is_file():
        pooling = any(alias.name == "DCNPooling" for alias in node.names)
        if not extension.replaces(copy) or (pooling and b"offset_fc" in copy.read_bytes()):
            return None
    return extension.ours


def _relative_file(path: Path | None, node: ast.ImportFrom) -> Path | None:
    if not path:
        return None
    folder = path.absolute().parent.joinpath(*[".."] * (node.level - 1))
    return folder.joinpath(*(node.module or "").split(".")).with_suffix(".py")
