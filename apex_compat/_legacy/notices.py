"""Tells the user what was done on their behalf, each thing once across all processes of a run."""

import contextlib
import os
import sys

__all__ = ["Notices"]


class Notices:
    """Processes agree on who speaks by creating an empty file per subject in a shared folder.

    Without that, each DataLoader worker would repeat itself in every epoch.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._seen: set[str] = set()

    def say(self, subject: str, message: str) -> None:
        if self.claim(subject) and sys.stderr:
            sys.stderr.write(f"apex_compat: {message}\n")

    def has_said(self, subject: str) -> bool:
        """Whether this process has raised ``subject``, so that a message need not be built."""
        return subject in self._seen

    def claim(self, subject: str) -> bool:
        """Whether this is the first time that any process has raised ``subject``."""
        if subject in self._seen:
            return False
        self._seen.add(subject)
        try:
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            os.close(os.open(os.path.join(self.folder, subject), os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return False
        except OSError:
            pass  # with nowhere to write, a repeated notice is better than none
        return True

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder):
                os.unlink(os.path.join(self.folder, name))
            os.rmdir(self.folder)
