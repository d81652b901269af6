"""Remembers what this run wrote with ``torch.save``, by SHA-256.

The pickle, which alone names code, is always hashed, and on its way to the file: what happens to
the file afterwards cannot enter that record. The whole file is hashed as well only if the pickle
names more than plain data, since a class can make anything of its tensors. So a state dict costs
no pass over its weights.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable
from typing import Any

from apex_compat._legacy.checkpoints import unpickler
from apex_compat._legacy.checkpoints.window import Window
from apex_compat._legacy.notices import Notices

__all__ = ["OwnSaves"]

_PIECE = 1 << 20


class OwnSaves:
    """Each record is a name in ``known``, and an empty file for the run's other processes.

    ``plain-PICKLE`` needs nothing more. ``objects-PICKLE`` needs ``file-LENGTH-DIGEST`` too.
    """

    def __init__(self, notices: Notices, known: set[str]) -> None:
        self._notices = notices
        self._known = known

    def save(self, write: Callable[[Any, Any], None], f: Any, pickle_module: Any) -> None:
        """Call ``write`` with a file and a pickle module that give the same bytes as these."""
        is_path = isinstance(f, (str, os.PathLike))
        file = _HashedFile(f) if hasattr(f, "write") and not is_path else None
        recorder = _Recorder(pickle_module, file)
        write(file or f, recorder)
        self._add(f"{'plain' if recorder.is_plain else 'objects'}-{recorder.digest}")
        if recorder.is_plain:
            return
        if file:
            self._add(f"file-{file.length}-{file.hash.hexdigest()}")
        elif os.path.isfile(f):
            # If the file is gone or unreadable already, then so is the need to recognise it.
            with contextlib.suppress(OSError), open(f, "rb") as written:
                self._add(_file_record(Window.rest_of(written)))

    def wrote(self, pickled: bytes, window: Window, may_be_followed: bool) -> bool:
        """Whether this run wrote the checkpoint in ``window``, whose pickle is ``pickled``."""
        digest = hashlib.sha256(pickled).hexdigest()
        if self._has(f"plain-{digest}"):
            return True
        if not self._has(f"objects-{digest}"):
            return False
        position = window.tell()
        found = self._has(_file_record(window))
        if not found and may_be_followed:
            starts = (window.part(0, length) for length in self._lengths() if length < window.size)
            found = any(self._has(_file_record(start)) for start in starts)
        window.seek(position)
        return found

    def _add(self, record: str) -> None:
        self._known.add(record)
        self._notices.claim(record)

    def _has(self, record: str) -> bool:
        folder = self._notices.folder
        is_shared = os.path.exists(os.path.join(folder, record)) and _is_private(folder)
        return is_shared or record in self._known

    def _lengths(self) -> list[int]:
        folder = self._notices.folder
        records = [*self._known, *(os.listdir(folder) if os.path.isdir(folder) else ())]
        return sorted({int(name.split("-")[1]) for name in records if name.startswith("file-")})


def _file_record(window: Window) -> str:
    digest = hashlib.sha256()
    window.seek(0)
    while piece := window.read(_PIECE):
        digest.update(piece)
    return f"file-{window.size}-{digest.hexdigest()}"


def _is_private(folder: str) -> bool:
    """The temporary folder is open to all, so another user could have made one of this name."""
    status = os.lstat(folder)
    is_ours = not hasattr(os, "geteuid") or (
        status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )
    return stat.S_ISDIR(status.st_mode) and is_ours


class _HashedFile:
    """Passes writes on. It has no ``fileno``, with which torch would write past it."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.hash = hashlib.sha256()
        self.length = 0
        self.is_wanted = True

    def write(self, data: Any) -> Any:
        # Protocol 5 hands over a large array's own buffer, which may be in Fortran order.
        data = data.raw() if hasattr(data, "raw") else data
        count = self._file.write(data)
        if self.is_wanted:
            written = memoryview(data)[: count if isinstance(count, int) else None]
            self.hash.update(written)
            self.length += len(written)
        return count

    def flush(self) -> None:
        self._file.flush()

    def seek(self, *position: int) -> Any:
        return self._file.seek(*position)


class _Recorder:
    """A pickle module for one ``torch.save``, which notes what its pickler writes."""

    def __init__(self, module: Any, whole_file: _HashedFile | None) -> None:
        self._module = module
        self.digest = ""
        self.is_plain = True
        recorder = self
        inherited = getattr(module.Pickler, "reducer_override", None)

        class Pickler(module.Pickler):
            def __init__(self, file: Any, *args: Any, **options: Any) -> None:
                self._hashed_file = _HashedFile(file)
                super().__init__(self._hashed_file, *args, **options)

            def reducer_override(self, value: Any) -> Any:
                """Pickle shows this each class and function before it writes the name."""
                if recorder.is_plain and callable(value) and not unpickler.allows(value):
                    recorder.is_plain = False
                return inherited(self, value) if inherited else NotImplemented

            def dump(self, value: object) -> None:
                super().dump(value)
                recorder.digest = self._hashed_file.hash.hexdigest()
                if whole_file:  # the storages are still to come
                    whole_file.is_wanted = not recorder.is_plain

        self.Pickler = Pickler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
