"""``apex-compat doctor PATH``: all that has changed under a script or a project, at once."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from apex_compat.migrate import tree
from apex_compat.migrate.edits import Kind
from apex_compat.migrate.files import Note, migrate_file
from apex_compat.migrate.survey import SURVEY

__all__ = ["show"]

_NEED_A_PERSON = (Kind.LIBRARY, Kind.EXTENSION, Kind.EDIT)


def show(paths: Sequence[Path]) -> int:
    """Print the list, and return the exit status."""
    # torch and numpy are imported to see what they lack. No file of the project may answer instead.
    roots = {os.getcwd(), *(os.path.abspath(p if p.is_dir() else p.parent) for p in paths)}
    sys.path[:] = [
        entry for entry in sys.path if os.path.abspath(entry) not in roots or "-packages" in entry
    ]
    files, passed_over = tree.collect(paths)
    listed: dict[str, list[str]] = {
        kind: [] for kind in (Kind.RESTORED, Kind.OPTION, *_NEED_A_PERSON)
    }
    for outcome in (migrate_file(file, rules=SURVEY) for file in files):
        unread = [outcome.skipped._replace(kind=Kind.EDIT)] if outcome.skipped else []
        for note in (note for note in (*outcome.findings, *unread) if note.kind):
            listed[note.kind].append(_line(outcome.path, note))
    for outcome in passed_over:
        assert outcome.skipped, "that is why it was passed over"
        print(f"Not read:\n{_line(outcome.path, outcome.skipped)}\n")
    for kind, lines in listed.items():
        if lines:
            print(f"{kind}:", *lines, "", sep="\n")
    count = sum(len(listed[kind]) for kind in _NEED_A_PERSON)
    verdict = f"{count} place{' needs' if count == 1 else 's need'}" if count else "nothing needs"
    print(f"Read {len(files):,} file{'s' * (len(files) != 1)}: {verdict} a person.")
    return int(bool(count))


def _line(path: Path, note: Note) -> str:
    return f"  {path}{f':{note.line}' if note.line else ''}: {note.message}"
