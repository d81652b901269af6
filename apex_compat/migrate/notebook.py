"""Notebooks. Their code cells are read as one module, and edits go into the original JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from apex_compat.migrate import engine, other_files
from apex_compat.migrate.edits import Edit, Finding, Unreadable
from apex_compat.migrate.rule import Rule
from apex_compat.migrate.source import parse

__all__ = ["plan"]

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{},]')
_CHARACTER = re.compile(r"(?i)\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.")
_CELL_MAGIC = re.compile(r"\s*%%(\w+).*")
_PYTHON_MAGICS = ("capture", "file", "prun", "python", "python3", "time", "timeit", "writefile")
_SHELL_MAGICS = ("bash", "script", "sh", "shell", "sx", "system")
_TIMED = re.compile(r"(?m)^([ \t]*)(%time(?:it)? +)(?=\w)")
_LINE_MAGIC = re.compile(
    r"(?m)(^[ \t]*(?:[\w, ]+=[ \t]*)?)"
    r"((?:%[A-Za-z]|!(?!=))(?:.*\\\r?\n)*[^\r\n]*|\?+[\w.]+|[\w.]+\?+(?=[ \t\r]*$))"
)


class _Cell(NamedTuple):
    number: int
    text: str
    #: Where in the JSON each character of the text starts, and one more entry for its end.
    places: list[int]


def plan(raw: str, path: Path | None, rules: Sequence[Rule]) -> tuple[list[Edit], list[Finding]]:
    """The edits and findings for a notebook, with offsets into its JSON."""
    edits: list[Edit] = []
    findings: list[Finding] = []
    code, owners = "", []
    for cell in _code_cells(raw):
        python, shell = _split(cell.text)
        shell_edits, shell_findings = other_files.plan_shell(shell)
        edits += [_in_json(edit, cell, 0) for edit in shell_edits]
        findings += [_located(finding, cell, 0) for finding in shell_findings]
        if (problem := _syntax_error(python)) is None:
            owners.append((len(code), cell))
            code += python + "\n\n"
        elif engine.triggered(python, rules):
            message = f"not valid Python 3 ({problem}), so left as it is: fix it and rerun"
            findings.append(_located(Finding(0, message), cell, 0))

    def owner(offset: int) -> tuple[_Cell, int]:
        return next((cell, start) for start, cell in reversed(owners) if start <= offset)

    result = engine.plan(code, engine.triggered(code, rules), path)
    edits += [_in_json(edit, *owner(edit.start)) for edit in result.edits]
    findings += [_located(finding, *owner(finding.offset)) for finding in result.findings]
    return edits, findings


def _in_json(edit: Edit, cell: _Cell, origin: int) -> Edit:
    start, end = cell.places[edit.start - origin], cell.places[edit.end - origin]
    return Edit(start, end, json.dumps(edit.text)[1:-1])


def _located(finding: Finding, cell: _Cell, origin: int) -> Finding:
    offset = finding.offset - origin
    line = cell.text.count("\n", 0, offset) + 1
    message = f"cell {cell.number}, line {line}: {finding.message}"
    return Finding(cell.places[offset], message, finding.kind)


def _syntax_error(text: str) -> str | None:
    try:
        parse(text)
    except SyntaxError as error:
        return error.msg
    return None


def _split(text: str) -> tuple[str, str]:
    """A cell's Python and its shell commands, each padded so that nothing moves."""
    if magic := _CELL_MAGIC.match(text):
        if magic[1] not in _PYTHON_MAGICS:
            return "", text if magic[1] in _SHELL_MAGICS else ""
        text = _blank(magic[0]) + text[magic.end() :]
    if _syntax_error(text) is None:
        return text, ""
    text = _TIMED.sub(lambda match: match[1] + "_;".ljust(len(match[2])), text)
    shell = _blank(text)
    for match in _LINE_MAGIC.finditer(text):
        shell = shell[: match.start(2)] + match[2] + shell[match.end(2) :]
    return _LINE_MAGIC.sub(lambda match: match[1] + "_" + _blank(match[2][1:]), text), shell


def _blank(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)


def _code_cells(raw: str) -> Iterator[_Cell]:
    try:
        notebook = json.loads(raw)
    except (ValueError, RecursionError) as error:
        message = f"damaged notebook ({error}): repair it in Jupyter or restore it, then rerun"
        raise Unreadable(message, getattr(error, "lineno", 0)) from error
    cells = _cells(notebook)
    literals: dict[tuple[object, ...], list[re.Match[str]]] = {}
    for where, literal in _strings(raw):
        literals.setdefault(where[:-1] if isinstance(where[-1], int) else where, []).append(literal)
    for number, (where, cell) in enumerate(cells, 1):
        found = literals.get((*where, "source")) or literals.get((*where, "input"))
        if cell.get("cell_type") == "code" and found:
            text = "".join(json.loads(literal[0]) for literal in found)
            places = [
                character.start()
                for literal in found
                for character in _CHARACTER.finditer(raw, literal.start() + 1, literal.end() - 1)
            ]
            yield _Cell(number, text, [*places, found[-1].end() - 1])


def _cells(notebook: Any) -> list[tuple[tuple[object, ...], dict[str, Any]]]:
    """Each cell with its path in the JSON. Format 3 kept them in worksheets."""
    try:
        sheets: list[tuple[tuple[object, ...], Any]] = [((), notebook)]
        if "cells" not in notebook:
            sheets = [(("worksheets", i), sheet) for i, sheet in enumerate(notebook["worksheets"])]
        return [
            ((*where, "cells", index), {**cell})
            for where, sheet in sheets
            for index, cell in enumerate(sheet["cells"])
        ]
    except (KeyError, TypeError) as error:
        message = "damaged notebook (no list of cells): repair it in Jupyter, then rerun"
        raise Unreadable(message) from error


def _strings(raw: str) -> Iterator[tuple[tuple[object, ...], re.Match[str]]]:
    """Each string value of a valid JSON text, with its path."""
    path: list[Any] = []  # an index for each open list; a key, or None before it, for each object
    for token in _TOKEN.finditer(raw):
        first = raw[token.start()]
        if first in "[{":
            path.append(0 if first == "[" else None)
        elif first in "]}":
            path.pop()
        elif first == ",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path[-1] is None:
            path[-1] = json.loads(token[0])
        else:
            yield tuple(path), token
