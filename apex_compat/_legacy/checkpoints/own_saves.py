"""Remembers what this run wrote with ``torch.save``, by the SHA-256 of its pickle.

The pickle is the only part of a checkpoint that names code, and is small beside the tensors. It is
hashed on its way to the file, so what happens to the file afterwards cannot enter the record.
"""

import hashlib
import os
import stat
from typing import Any

from apex_compat._legacy.notices import Notices

__all__ = ["OwnSaves"]


class OwnSaves:
    """The other processes of the run see each digest as an empty file in the run's folder."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._digests: set[str] = set()

    def __contains__(self, pickled: bytes) -> bool:
        digest = hashlib.sha256(pickled).hexdigest()
        if digest in self._digests:
            return True
        folder = self._notices.folder
        return os.path.exists(os.path.join(folder, f"saved-{digest}")) and _is_private(folder)

    def add(self, digest: str) -> None:
        self._digests.add(digest)
        self._notices.claim(f"saved-{digest}")

    def recording(self, pickle_module: Any) -> Any:
        """A ``pickle_module`` for ``torch.save`` that writes the same bytes, and records them."""
        add = self.add

        class Pickler(pickle_module.Pickler):
            def __init__(self, file: Any, *args: Any, **options: Any) -> None:
                self._hashed_file = _HashedFile(file)
                super().__init__(self._hashed_file, *args, **options)

            def dump(self, obj: object) -> None:
                super().dump(obj)
                add(self._hashed_file.hash.hexdigest())

        return _WithPickler(pickle_module, Pickler)


def _is_private(folder: str) -> bool:
    """The temporary folder is open to all, so another user could have made one of this name."""
    status = os.lstat(folder)
    is_ours = not hasattr(os, "geteuid") or (
        status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )
    return stat.S_ISDIR(status.st_mode) and is_ours


class _HashedFile:
    def __init__(self, file: Any) -> None:
        self._file = file
        self.hash = hashlib.sha256()

    def write(self, data: Any) -> Any:
        # Protocol 5 hands over a large array's own buffer, which may be in Fortran order.
        data = data.raw() if hasattr(data, "raw") else data
        self.hash.update(data)
        return self._file.write(data)


class _WithPickler:
    def __init__(self, module: Any, pickler: type) -> None:
        self._module = module
        self.Pickler = pickler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
