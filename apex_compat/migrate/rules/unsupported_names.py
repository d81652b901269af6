"""Reports the apex names that this package does not provide."""

import ast

from apex_compat._catalog import names
from apex_compat._catalog.extensions import EXTENSIONS
from apex_compat.migrate import scopes
from apex_compat.migrate.edits import Finding
from apex_compat.migrate.rule import Results, rule
from apex_compat.migrate.source import Source

__all__ = ["unsupported_names"]

_OURS = tuple(names.to_apex(extension.ours) for extension in EXTENSIONS.values())


@rule(
    r"apex|amp\.|_cuda\b|fast_layer_norm|fused_rotary",
    ast.Import,
    ast.ImportFrom,
    ast.Attribute,
)
def unsupported_names(source: Source, node: ast.Import | ast.ImportFrom | ast.Attribute) -> Results:
    if isinstance(node, ast.Attribute):
        used = _used_through_attributes(source, node)
    else:
        used = scopes.imported_names(node)
    for message in dict.fromkeys(filter(None, map(_problem, used))):
        yield Finding(source.start(node), message)


def _used_through_attributes(source: Source, node: ast.Attribute) -> list[str]:
    """The name, if its last part is the first that is missing. Imports have their own report."""
    name = scopes.dotted_name(source, node)
    return [name] if name and not _problem(name.rpartition(".")[0]) else []


def _problem(name: str) -> str | None:
    name = names.to_apex(name).removesuffix(".*")
    if message := names.left_out(name):
        return message
    if not name.startswith("apex.") or f"{name}.".startswith(("apex.ops.", "apex.masks.", *_OURS)):
        return None
    missing = names.unlisted(name)
    return missing and (
        f"{missing} is not among the names that apex_compat provides: "
        "find the nearest one in docs/api.md"
    )
