"""One file, from its bytes to its migrated bytes."""

import codecs
import io
import re
import tokenize
from bisect import bisect_right
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from apex_compat.migrate import engine, extension_sources, notebook, other_files
from apex_compat.migrate.edits import Edit, Finding, Unreadable, splice
from apex_compat.migrate.rule import Rule
from apex_compat.migrate.rules.every import RULES
from apex_compat.migrate.source import parse

__all__ = ["Note", "Outcome", "migrate_bytes", "migrate_file", "reader_for"]

#: Beyond these sizes a file is generated, or is data. Notebooks are mostly stored output.
_SIZE_LIMIT = 2 * 2**20
_NOTEBOOK_SIZE_LIMIT = 100 * 2**20

_SHELL_SUFFIXES = {".bash", ".bat", ".cmd", ".ksh", ".mk", ".pbs", ".ps1", ".sbatch", ".sh"}
_SHELL_SUFFIXES |= {".slurm", ".sub", ".zsh"}
_REQUIREMENTS = re.compile(
    r"(?i)(.*(requirements|constraints).*\.(txt|in|pip)|(.*env.*|conda.*|meta)\.ya?ml"
    r"|pyproject\.toml|setup\.cfg|Pipfile)"
)
_LINE_END = re.compile(r"\r\n|\r|\n")
_PYTHON_2 = re.compile(r"print[ \t]+[\w'\">]|except[ \t]+[\w.]+[ \t]*,[ \t]*\w+:")


class Note(NamedTuple):
    """A message about a line of a file, or with line 0 about all of it."""

    line: int
    message: str
    kind: str = ""


class Outcome(NamedTuple):
    """What migrating a file would do. Both contents are empty if it needs no change."""

    path: Path
    before: bytes = b""
    after: bytes = b""
    findings: tuple[Note, ...] = ()
    skipped: Note | None = None


Reader = Callable[[str, Path, Sequence[Rule]], tuple[list[Edit], list[Finding]]]


def migrate_file(path: Path, verify: bool = False, rules: Sequence[Rule] = RULES) -> Outcome:
    """Work out a file's migration without writing it. A file that cannot be read is skipped."""
    try:
        if not reader_for(path):
            return Outcome(path)
        limit = _NOTEBOOK_SIZE_LIMIT if path.suffix.lower() == ".ipynb" else _SIZE_LIMIT
        if path.stat().st_size > limit:
            raise Unreadable(f"larger than {limit >> 20} MB: migrate it by hand if it uses apex")
        before = path.read_bytes()
        after, findings = migrate_bytes(before, path, verify, rules)
    except Unreadable as error:
        return Outcome(path, skipped=Note(error.line, str(error)))
    except RecursionError:
        return Outcome(path, skipped=Note(0, "nested too deeply: migrate it by hand"))
    except OSError as error:
        return Outcome(path, skipped=Note(0, f"cannot be read ({error.strerror})"))
    if after == before:
        return Outcome(path, findings=findings)
    return Outcome(path, before, after, findings)


def migrate_bytes(
    data: bytes, path: Path, verify: bool = True, rules: Sequence[Rule] = RULES
) -> tuple[bytes, tuple[Note, ...]]:
    """The new content of the file ``path`` that holds ``data``, and what is left to do by hand.

    With ``verify``, Python that was edited is parsed again. Raises `Unreadable`.
    """
    reader = reader_for(path)
    assert reader, f"no reader for {path}"
    mark, encoding = _encoding(data, reader)
    # Outside Python, bytes of another encoding are carried through unread.
    errors = "strict" if reader is _python else "surrogateescape"
    try:
        text = data[len(mark) :].decode(encoding, errors)
    except (UnicodeError, LookupError) as error:
        raise Unreadable(_BAD_ENCODING.format(error)) from error
    edits, findings = reader(text, path, rules)
    line_ends = [match.end() for match in _LINE_END.finditer(text)] if findings else []
    notes = tuple(sorted({Note(bisect_right(line_ends, f.offset) + 1, *f[1:]) for f in findings}))
    if not edits:
        return data, notes
    if mark + text.encode(encoding, errors) != data:
        raise Unreadable(f"its encoding, {encoding}, would not keep every byte: save it as UTF-8")
    result = splice(text, edits)
    if verify and reader is _python:
        _verify(result)
    return mark + result.encode(encoding, errors), notes


def reader_for(path: Path) -> Reader | None:
    """The function that reads this kind of file, or None if it is of no interest."""
    suffix, name = path.suffix.lower(), path.name
    if suffix in (".py", ".pyi", ".pyw"):
        return _python
    if suffix == ".ipynb":
        return notebook.plan
    if suffix in _SHELL_SUFFIXES or name.startswith(("Makefile", "Dockerfile")):
        return _shell
    if suffix in extension_sources.SUFFIXES:
        return lambda text, path, rules: extension_sources.plan(text, path)
    if _REQUIREMENTS.fullmatch(name) or (suffix == ".txt" and path.parent.name == "requirements"):
        return lambda text, path, rules: other_files.plan_requirements(text)
    return None if suffix else _reader_for_script(path)


def _reader_for_script(path: Path) -> Reader | None:
    with path.open("rb") as file:
        first_line = file.readline(200)
    if re.match(rb"#!.*python", first_line):
        return _python
    return _shell if re.match(rb"#!.*sh\b", first_line) else None


def _shell(text: str, path: Path, rules: Sequence[Rule]) -> tuple[list[Edit], list[Finding]]:
    return other_files.plan_shell(text)


def _python(text: str, path: Path, rules: Sequence[Rule]) -> tuple[list[Edit], list[Finding]]:
    rules = engine.triggered(text, rules)
    if not rules and not _PYTHON_2.search(text):
        return [], []
    try:
        result = engine.plan(text, rules, path)
    except SyntaxError as error:
        step = "convert it from Python 2" if _PYTHON_2.search(text) else "fix it"
        message = f"not valid Python 3 ({error.msg}): {step}, then rerun"
        raise Unreadable(message, error.lineno or 0) from error
    if path.name == "setup.py":
        result.findings.extend(other_files.plan_requirements(text)[1])
    return list(result.edits), result.findings


_BAD_ENCODING = "cannot be decoded ({}): save it as UTF-8, or declare its encoding, then rerun"
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def _encoding(data: bytes, reader: Reader) -> tuple[bytes, str]:
    """The byte order mark that the file starts with, if any, and the encoding of the rest."""
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return mark, encoding
    if reader is not _python:
        return b"", "utf-8"
    try:
        first_lines = io.BytesIO(data[:4096].replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
        return b"", tokenize.detect_encoding(first_lines.readline)[0]
    except (SyntaxError, UnicodeError) as error:
        raise Unreadable(_BAD_ENCODING.format(error)) from error


def _verify(text: str) -> None:
    try:
        parse(text)
    except SyntaxError as error:
        message = f"the rewrite would not parse ({error.msg}): migrate it by hand, and report this"
        raise Unreadable(message, error.lineno or 0) from error
