"""A part of a file, read without believing any length that the file states."""

import io
import os
from typing import Any

from apex_compat._legacy.checkpoints.refusals import Truncated

__all__ = ["Window"]

#: A compressed stream copies what it reads, so a large storage is read in pieces.
_PIECE = 1 << 24


class Window(io.RawIOBase):
    """``size`` bytes of ``file`` from ``start``, as a file. Reads stop at its end."""

    def __init__(self, file: Any, start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size
        self.seek(0)

    @classmethod
    def rest_of(cls, file: Any) -> "Window":
        start = file.tell()
        file.seek(0, os.SEEK_END)
        return cls(file, start, max(file.tell() - start, 0))

    def part(self, start: int, size: int) -> "Window":
        """Windows share the file's position: `seek` before going back to an earlier one."""
        if not 0 <= size <= self.size - start:
            raise Truncated("it ends in the middle of a record")
        return Window(self.file, self.start + start, size)

    @property
    def left(self) -> int:
        return max(self.size - self._position, 0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self.size if whence == os.SEEK_END else self._position
        if offset < 0:
            raise OSError("seek before the start of the checkpoint")
        self.file.seek(self.start + min(offset, self.size))
        self._position: int = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        size = self.left if size is None or size < 0 else min(size, self.left)
        data = self.file.read(size)
        while len(data) < size and (more := self.file.read(size - len(data))):
            data += more
        self._position += len(data)
        return data

    def readline(self, size: int | None = -1) -> bytes:
        """A pickle's lines are names and numbers, so one without an end is not read to the last."""
        line = self.file.readline(min(_PIECE if size is None or size < 0 else size, self.left))
        self._position += len(line)
        return line

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: self.left]
        done = 0
        while done < len(view):
            piece = view[done : done + _PIECE]
            if hasattr(self.file, "readinto"):
                count = self.file.readinto(piece)
            else:
                count = len(data := self.file.read(len(piece)))
                piece[:count] = data
            if not count:
                break
            done += count
        self._position += done
        return done

    def exactly(self, size: int) -> bytes:
        if size > self.left or len(data := self.read(size)) != size:
            raise Truncated("it ends in the middle of a record")
        return data
