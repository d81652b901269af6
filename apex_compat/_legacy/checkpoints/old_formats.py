"""The two formats before torch 1.6. Nothing of torch's reader is used, and nothing is extracted.

The stream is five pickles (a magic number, a version, facts about the machine, the value, the keys
of its storages), and then each storage as a count and its elements. The tar, of torch 0.1, has the
members ``storages``, ``tensors`` and ``pickle``. Both are little-endian.
"""

import ctypes
import pickle
import struct
import sys
import tarfile
from typing import Any

import torch

from apex_compat._legacy import _torch_private
from apex_compat._legacy.checkpoints import tensors
from apex_compat._legacy.checkpoints.reading import Reading, describe_storage
from apex_compat._legacy.checkpoints.refusals import Damaged, NotACheckpoint, Refused, Truncated
from apex_compat._legacy.checkpoints.unpickler import next_pickle
from apex_compat._legacy.checkpoints.window import Window

__all__ = ["is_stream", "is_tar", "read_stream", "read_tar"]

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_STARTS = [pickle.dumps(_MAGIC_NUMBER, protocol) for protocol in range(6)]
_MEMBERS = ("storages", "tensors", "pickle")


def is_stream(start: bytes) -> bool:
    """Also true of a file that ends within the magic number."""
    return any(start[: len(magic)] == magic[: len(start)] for magic in _STARTS)


def is_tar(start: bytes) -> bool:
    return start[257:262] == b"ustar"


def read_stream(window: Window, reading: Reading) -> Any:
    _magic, version, _machine = (reading.header(next_pickle(window)) for _ in range(3))
    if type(version) is not int or version != _VERSION:
        raise Damaged("it states a version of the format that does not exist")
    pickled = next_pickle(window)
    keys = reading.header(next_pickle(window))
    storages = _Storages(reading.map_location, window.left)

    def load_stored(saved: Any) -> Any:
        if _is_module_class(saved):
            return saved[1]
        if type(saved) is not tuple or len(saved) != 6:
            raise Damaged("it describes a storage wrongly")
        storage = storages.declare(*saved[1:5])
        return storage if saved[5] is None else storages.part(storage, *_fields(saved[5], 3))

    value = reading.content(pickled, load_stored, window, in_stream=True)
    for key in _fields(keys):
        storages.fill(key, _integers(window, 1)[0], window)
    if storages.unfilled:
        raise Damaged("a storage is missing")
    reading.check_values()
    return value


def _is_module_class(saved: Any) -> bool:
    """A module's class is saved with its source, only to warn of changes. It is not compared."""
    return type(saved) is tuple and len(saved) == 4 and isinstance(saved[1], type)


def read_tar(window: Window, reading: Reading) -> Any:
    members, end = _members(window)
    stored: dict[str, Any] = {}

    def load_stored(saved: Any) -> Any:
        if type(saved) is tuple and saved and isinstance(saved[0], type):
            return saved[0]
        if _key(saved) not in stored:
            raise Damaged("a storage or a tensor is missing")
        return stored[_key(saved)]

    member = window.part(*members["storages"])
    storages = _Storages(reading.map_location, member.size)
    for _ in range(_count(reading.header(next_pickle(member)))):
        key, location, kind = _fields(reading.header(next_pickle(member)), 3)
        (count,) = _integers(member, 1)
        stored[_key(key)] = storages.declare(kind, key, location, count)
        storages.fill(key, count, member)
    for part in _fields(reading.header(next_pickle(member))):
        key, whole, offset, count = _fields(part, 4)
        stored[_key(key)] = storages.part(load_stored(_key(whole)), key, offset, count)

    member = window.part(*members["tensors"])
    for _ in range(_count(reading.header(next_pickle(member)))):
        key, storage, _kind = _fields(reading.header(next_pickle(member)), 3)
        rank = _integers(member, 1)[0] & 0xFFFFFFFF  # four bytes, and four that were never set
        size, stride, (offset,) = (_integers(member, count) for count in (rank, rank, 1))
        # There were no scalars then: a tensor without dimensions was an empty one.
        size, stride = (size, stride) if rank else ((0,), (1,))
        try:
            stored[_key(key)] = tensors.view(load_stored(_key(storage)), offset, size, stride)
        except Refused:
            raise
        except (RuntimeError, ValueError) as error:
            raise Damaged("it describes a tensor wrongly") from error

    value = reading.content(window.part(*members["pickle"]).read(), load_stored, window)
    reading.check_values()
    window.seek(end)
    return value


def _members(window: Window) -> tuple[dict[str, tuple[int, int]], int]:
    """The start and size of each member, and the archive's end.

    Only the fixed headers are read. ``tarfile.open`` would also follow links and extended headers.
    """
    members, position = {}, 0
    while any(block := window.part(position, tarfile.BLOCKSIZE).read()):
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        except (tarfile.HeaderError, ValueError):
            raise Damaged("its tar archive has an invalid header") from None
        position += tarfile.BLOCKSIZE
        window.part(position, header.size)  # raises unless it lies within the file
        if header.isreg():
            members[header.name] = position, header.size
        position += header.size + -header.size % tarfile.BLOCKSIZE
    if not all(name in members for name in _MEMBERS):
        raise NotACheckpoint("it is a tar archive that torch.save did not write")
    position += 2 * tarfile.BLOCKSIZE
    return members, min(position + -position % tarfile.RECORDSIZE, window.size)


class _Storages:
    """The storages of one file, which together cannot be larger than the ``room`` it has."""

    def __init__(self, map_location: Any, room: int) -> None:
        self._move = _torch_private.storage_mover(map_location)
        self._room = room
        self._declared: dict[str, tuple[Any, int]] = {}
        self._parts: dict[str, Any] = {}
        self.unfilled: dict[str, torch.dtype] = {}

    def declare(self, kind: Any, key: Any, location: Any, count: Any) -> Any:
        dtype, key, location = describe_storage(kind, _key(key), location)
        size = _count(count) * dtype.itemsize
        if key not in self._declared:
            if size > self._room:
                raise Truncated("it ends before its storages do")
            self._room -= size
            self._declared[key] = self._move(torch.UntypedStorage(size), location), size
            self.unfilled[key] = dtype
        memory, declared_size = self._declared[key]
        if size != declared_size:
            raise Damaged("it states two sizes for one storage")
        return _torch_private.typed(memory, dtype)

    def part(self, storage: Any, key: Any, offset: Any, count: Any) -> Any:
        """Before torch 0.4, a storage could be a view of another."""
        if type(storage) is not torch.TypedStorage:
            raise Damaged("it describes a storage wrongly")
        memory, width = _torch_private.untyped(storage), storage.dtype.itemsize
        start, end = _count(offset) * width, (offset + _count(count)) * width
        if end > memory.nbytes():
            raise Damaged("a storage reaches outside the one that it is a part of")
        if _key(key) not in self._parts:
            self._parts[_key(key)] = _torch_private.typed(memory[start:end], storage.dtype)
        return self._parts[_key(key)]

    def fill(self, key: Any, count: int, window: Window) -> None:
        dtype = self.unfilled.pop(_key(key), None)
        if dtype is None:
            raise Damaged("it has a storage twice, or one that nothing uses")
        target, size = self._declared[_key(key)]
        if count * dtype.itemsize != size:
            raise Damaged("a storage does not have the size that is stated")
        # A callable map_location may have returned any storage, so its size is not taken on faith.
        in_place = target.device.type == "cpu" and target.nbytes() == size
        memory = target if in_place else torch.UntypedStorage(size)
        if size and window.readinto((ctypes.c_char * size).from_address(memory.data_ptr())) < size:
            raise Truncated("it ends before its storages do")
        if sys.byteorder == "big":
            memory.byteswap(dtype)
        if not in_place:
            target.copy_(memory)


def _key(value: Any) -> str:
    """Keys are addresses, written as numbers in some places and as text in others."""
    if type(value) is int and value.bit_length() <= 64:
        return str(value)
    if type(value) not in (str, bytes) or len(value) > 255:
        raise Damaged("it describes a storage wrongly")
    return value if type(value) is str else value.decode("latin-1")


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise Damaged("it states an invalid size")
    return value


def _fields(value: Any, length: int | None = None) -> Any:
    if type(value) not in (tuple, list) or length not in (None, len(value)):
        raise Damaged("it describes a storage wrongly")
    return value


def _integers(window: Window, count: int) -> tuple[int, ...]:
    data = window.exactly(8 * count)
    return struct.unpack(f"<{count}q", data)
