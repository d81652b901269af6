"""Runs rules over Python text."""

import ast
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from apex_compat.migrate.edits import Edit, Finding
from apex_compat.migrate.rule import Rule
from apex_compat.migrate.source import Source

__all__ = ["Plan", "plan", "triggered"]


class Plan(NamedTuple):
    """The edits to a text, each with the rule that made it, and what is left for the user."""

    edits: dict[Edit, Rule]
    findings: list[Finding]


def triggered(text: str, rules: Iterable[Rule]) -> list[Rule]:
    """The rules that could apply. With none, there is no need to parse the text."""
    return [rule for rule in rules if rule.trigger.search(text)]


def plan(
    text: str, rules: Sequence[Rule], path: Path | None = None, keep_lines: bool = False
) -> Plan:
    """Find what ``rules`` make of ``text``. Raises SyntaxError."""
    source = Source(text, path, keep_lines)
    result = Plan({}, [])
    for rule in rules:
        for node in source.near(rule.trigger):
            if isinstance(node, rule.nodes):
                _visit(source, rule, node, result)
    _drop_inner_edits(result.edits)
    return result


def _drop_inner_edits(edits: dict[Edit, Rule]) -> None:
    """Text that one rule removes needs no edit from another."""
    reached = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start < reached:
            del edits[edit]
        reached = max(reached, edit.end)


def _visit(source: Source, rule: Rule, node: ast.AST, result: Plan) -> None:
    found = list(rule.visit(source, node))
    if not found:
        return
    edits = [item for item in found if isinstance(item, Edit)]
    enclosing = [parent for parent in source.ancestors(node) if isinstance(parent, ast.JoinedStr)]
    if edits and enclosing and not _fits_in_f_string(source, node, edits):
        message = f"cannot rewrite `{ast.unparse(node)}` in this f-string: move it to a variable"
        result.findings.append(Finding(source.start(enclosing[-1]), message))
        return
    result.edits.update(dict.fromkeys(edits, rule))
    result.findings.extend(item for item in found if isinstance(item, Finding))


def _fits_in_f_string(source: Source, node: ast.AST, edits: list[Edit]) -> bool:
    """Before Python 3.12, positions in an f-string can be wrong, and quotes can end it."""
    if any(quote in edit.text for edit in edits for quote in "'\""):
        return False
    try:
        return ast.dump(ast.parse(f"({source.text_of(node)})", mode="eval").body) == ast.dump(node)
    except SyntaxError:
        return False
