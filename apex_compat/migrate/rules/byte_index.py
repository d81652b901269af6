"""``x[mask] = 0`` with a uint8 mask, which torch hands to ``masked_fill_`` and so refuses.

An index may be anything, so it is converted only where the source shows that it is uint8.
"""

import ast
import re

from apex_compat.migrate import masks
from apex_compat.migrate.rule import Results, rule
from apex_compat.migrate.source import Source

__all__ = ["byte_index"]

_USES = re.compile(r"\]\s*=|~")


@rule(r"\.byte\(|\.ByteTensor\(|torch\.uint8", ast.Module, on_import="uint8 indices become bool")
def byte_index(source: Source, module: ast.Module) -> Results:
    for node in source.near(_USES):
        if not isinstance(node, ast.Subscript):
            continue
        # Reading still works, unless the mask is inverted.
        affected = isinstance(node.ctx, ast.Store) or masks.is_inverted(node.slice)
        in_string = any(isinstance(parent, ast.JoinedStr) for parent in source.ancestors(node))
        if affected and not in_string and masks.is_byte(source, node.slice, node):
            yield from masks.conversions(source, node.slice, node)
