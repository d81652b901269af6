"""Every spelling of ``import apex``. Each keeps the names that it binds."""

import ast

from apex_compat._catalog import names
from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.neighbours import module_beside
from apex_compat.migrate.rule import Results, rule
from apex_compat.migrate.source import Source

__all__ = ["apex_imports"]


@rule(r"apex\b", ast.Import, ast.ImportFrom)
def apex_imports(source: Source, node: ast.Import | ast.ImportFrom) -> Results:
    edits = list(_plain(source, node) if isinstance(node, ast.Import) else _from(source, node))
    own = edits and module_beside(source.path, "apex")
    if own and own.name == "apex.py":
        message = f"`apex` may be your own {own}. If you mean NVIDIA's, rename that file and rerun"
        yield Finding(source.start(node), message)
    else:
        yield from edits


def _is_provided(module: str) -> bool:
    # An import of something that was left out stays as it is: a real apex may still serve it.
    return bool(names.to_compat(module)) and not names.left_out(module)


def _plain(source: Source, node: ast.Import) -> Results:
    aliases = [alias for alias in node.names if _is_provided(alias.name)]
    for alias in aliases:
        end_of_apex = source.start(alias) + len("apex")
        yield Edit(end_of_apex, end_of_apex, "_compat")
    # `import apex.amp` binds `apex`, which `import apex_compat.amp` does not.
    binding = [alias for alias in aliases if not alias.asname]
    for alias in binding:
        if alias.name == "apex":
            end_of_apex = source.end(alias)
            yield Edit(end_of_apex, end_of_apex, " as apex")
    if binding and all(alias.name != "apex" for alias in binding):
        yield source.insert_after(binding[-1], ", apex_compat as apex")


def _from(source: Source, node: ast.ImportFrom) -> Results:
    if not node.level and any(_is_provided(f"{node.module}.{a.name}") for a in node.names):
        end_of_apex = source.text.index("apex", source.start(node)) + len("apex")
        yield Edit(end_of_apex, end_of_apex, "_compat")
