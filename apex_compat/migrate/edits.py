"""What a rule produces: edits to splice in, and findings for the user to act on."""

from collections.abc import Iterable
from typing import NamedTuple

__all__ = ["Edit", "Finding", "Kind", "Unreadable", "splice"]


class Edit(NamedTuple):
    """Replace the characters from ``start`` up to ``end`` by ``text``."""

    start: int
    end: int
    text: str


class Kind:
    """The headings of ``doctor PATH``."""

    RESTORED = "`run` restores or serves"
    OPTION = "May need an option of `run`"
    LIBRARY = "Needs an older library"
    EXTENSION = "Will not build"
    EDIT = "Needs an edit"


class Finding(NamedTuple):
    """Something at a character offset that needs a person, with the next step."""

    offset: int
    message: str
    #: The `Kind` under which ``doctor`` lists it, if it does.
    kind: str = ""


class Unreadable(Exception):
    """A file cannot be migrated. The message gives the cause and the next step."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


def splice(text: str, edits: Iterable[Edit]) -> str:
    """Apply edits that do not overlap. Insertions at one place keep their order."""
    pieces: list[str] = []
    position = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start < position:
            raise ValueError(f"edits overlap at offset {edit.start}")
        pieces += text[position : edit.start], edit.text
        position = edit.end
    return "".join(pieces) + text[position:]
