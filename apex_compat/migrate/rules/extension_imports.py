"""Imports of ``amp_C``, DCNv2 and the other compiled extensions."""

import ast
import re
from pathlib import Path

from apex_compat._catalog.extensions import EXTENSIONS, VENDORED
from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.neighbours import our_extension
from apex_compat.migrate.rule import Results, rule
from apex_compat.migrate.source import Source

__all__ = ["extension_imports"]

_FROM = re.compile(r"from[\s\\]*([.\w\s\\]+?)[\s\\]*\bimport\b")


@rule(
    r"_C\b|_cuda\b|_ext\b|dcn_v2|depthwise_conv3d|DWCONV_CUDA|utils\.ffi",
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
        module = _FROM.match(source.text, source.start(node))
        assert module, "every `from` statement has this form"
        space = "" if source.text[module.start(1) - 1].isspace() else " "
        yield Edit(module.start(1), module.end(1), space + ours)


def _hint(source: Source) -> str:
    return ". For DCNv2, use apex_compat.ops.dcn_v2" if "dcn_v2" in source.text else ""


def _replacement(source: Source, node: ast.ImportFrom) -> str | None:
    extension = None if node.level else EXTENSIONS.get(node.module or "")
    if not extension:
        return _vendored(source, node)
    # A name that the original lacks means a fork, which ours cannot stand in for.
    forked = extension.defines and any(a.name not in (*extension.defines, "*") for a in node.names)
    return None if forked else _bare(source, node.module or "")


def _bare(source: Source, name: str) -> str | None:
    # Many projects call their own extension `_ext`, and it may not have been built yet.
    if name == "_ext" and not re.search(r"dcn_v2_(\w+_)?(for|back)ward", source.text):
        return None
    return our_extension(source.path, name) if name in EXTENSIONS else None


def _plain(source: Source, node: ast.Import) -> Results:
    for alias in node.names:
        if ours := _bare(source, alias.name):
            package, _, module = ours.rpartition(".")
            bound = alias.asname or alias.name
            if len(node.names) == 1:
                renamed = "" if bound == module else f" as {bound}"
                yield source.replace(node, f"from {package} import {module}{renamed}")
            else:
                yield source.replace(alias, f"{ours} as {bound}")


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
