"""Writes a whole migration or none of it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from apex_compat.migrate.files import Outcome

__all__ = ["WriteError", "write_all"]


class WriteError(Exception):
    """A file could not be written, and every file is as it was."""


def write_all(changes: Sequence[Outcome]) -> None:
    """Stage every new content beside its file, and only then rename them all into place."""
    staged: list[Path] = []
    replaced: list[Outcome] = []
    try:
        for change in changes:
            staged.append(_stage(change.path, change.after))
            if change.path.read_bytes() != change.before:
                raise OSError(0, "it changed while it was being migrated")
        for change, temporary in zip(changes, staged, strict=True):
            os.replace(temporary, change.path)
            replaced.append(change)
    except BaseException as error:
        for done in replaced:
            os.replace(_stage(done.path, done.before), done.path)
        if isinstance(error, OSError):
            message = f"cannot write {change.path}: {error.strerror}. No file was changed."
            raise WriteError(message) from error
        raise
    finally:
        for temporary in staged:
            temporary.unlink(missing_ok=True)


def _stage(path: Path, content: bytes) -> Path:
    """A new file beside ``path``, with its mode and, where that is allowed, its owner."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".apex_compat-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(PermissionError, AttributeError):  # Windows has no chown
            status = path.stat()
            os.chown(name, status.st_uid, status.st_gid)
        shutil.copymode(path, name)
    except BaseException:
        os.unlink(name)
        raise
    return Path(name)
