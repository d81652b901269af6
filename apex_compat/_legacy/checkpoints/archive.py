"""The zip format of torch 1.6 and later.

torch reads the storages, which keeps ``mmap``, byte order and fake tensors as they are. Before it
does, each size is checked against the archive's directory, and the pickle is run by us.
"""

import struct
import types
import zipfile
from typing import Any

from apex_compat._legacy import _torch_private
from apex_compat._legacy.checkpoints.reading import Reading, describe_storage
from apex_compat._legacy.checkpoints.refusals import Damaged, NotACheckpoint, NotPlain, TooCostly
from apex_compat._legacy.checkpoints.window import Window

__all__ = ["SIGNATURE", "first_archive", "read"]

SIGNATURE = b"PK\x03\x04"
# torch.save does not compress, but a checkpoint that was zipped again loads too.
_EXPANSION = 16
_FREE_STORAGE_BYTES = 1 << 28
_FREE_OTHER_BYTES = 1 << 20
_DIRECTORY_ENTRY = 46
#: An archive's last bytes: the zip64 end record, the locator with its offset, and the plain record.
_ZIP64_END = struct.Struct("<4s52x4s4xQ4x22x")
_BAD_DIRECTORY = (zipfile.BadZipFile, NotImplementedError, OverflowError, ValueError, struct.error)


def read(window: Window, reading: Reading, mapped_path: str | None) -> Any:
    archive, records = first_archive(window)
    sizes = _checked_sizes(records, archive.size)

    class Unpickler:
        """What torch's reader expects of one. It sets ``persistent_load``."""

        persistent_load: Any

        def __init__(self, file: Any) -> None:
            self._pickled = file.read()

        def load(self) -> Any:
            value = reading.content(self._pickled, self._load_stored, archive)
            reading.check_values()
            return value

        def _load_stored(self, saved: Any) -> Any:
            if type(saved) is not tuple or len(saved) != 5 or type(saved[4]) is not int:
                raise Damaged("it describes a storage wrongly")
            dtype, key, location = describe_storage(*saved[1:4])
            if sizes.get(f"data/{key}") != saved[4] * dtype.itemsize:
                raise Damaged("a storage is missing, or does not have the size that is stated")
            return self.persistent_load(("storage", saved[1], str(key), location, saved[4]))

    archive.seek(0)
    module = types.SimpleNamespace(Unpickler=Unpickler)
    open_reader = _torch_private.zip_reader()
    try:
        reader = open_reader(archive)
    except (RuntimeError, ValueError) as error:
        if "maximum supported version" in str(error):
            raise
        raise Damaged("torch cannot open its zip archive") from error
    try:
        value = _torch_private.load_zip(reader, reading.map_location, module, mapped_path)
    except RuntimeError as error:
        if "PytorchStreamReader" in str(error):
            raise Damaged("torch cannot read a record of its zip archive") from error
        raise
    window.seek(archive.size)
    return value


def first_archive(window: Window) -> tuple[Window, list[zipfile.ZipInfo]]:
    """A zip's directory is at its end, so several in one stream are found from the last back."""
    size = window.size
    while True:
        archive = window.part(0, size)
        if (start := _zip64_start(archive)) > 0:
            size = start
            continue
        try:
            with zipfile.ZipFile(archive) as directory:
                records = directory.infolist()
        except _BAD_DIRECTORY:
            raise Damaged("its zip directory is missing or invalid, as in a cut-off file") from None
        start = min((record.header_offset for record in records), default=-1)
        if start == 0:
            return archive, records
        # An archive has room for its own directory, so no byte is read for two of them.
        if not 0 < start <= size - _DIRECTORY_ENTRY * len(records):
            raise Damaged("its zip directory is invalid")
        size = start


def _zip64_start(window: Window) -> int:
    """Where the last archive starts, if it ends in zip64 records as torch's do, and otherwise 0.

    Recent releases of ``zipfile`` look for those records from the start of the stream, and so find
    another archive's if that is of the same size.
    """
    if (end := window.size - _ZIP64_END.size) < 0:
        return 0
    window.seek(end)
    record, locator, offset = _ZIP64_END.unpack(window.read(_ZIP64_END.size))
    return end - offset if (record, locator) == (b"PK\x06\x06", b"PK\x06\x07") else 0


def _checked_sizes(records: list[zipfile.ZipInfo], size: int) -> dict[str, int]:
    """The size of each record, by its name below the archive's one folder."""
    sizes = {record.filename.partition("/")[2]: record.file_size for record in records}
    if "constants.pkl" in sizes:
        raise NotPlain("it holds a TorchScript program, which is code")
    if "data.pkl" not in sizes:
        raise NotACheckpoint("it is a zip archive that torch.save did not write")
    # torch finds a record by its name in any case, and so could read another than was checked.
    files = [record.filename.partition("/")[2].lower() for record in records if not record.is_dir()]
    if len(set(files)) != len(files):
        raise Damaged("its zip archive has two records of one name")
    storages = sum(length for name, length in sizes.items() if name.startswith("data/"))
    others = sum(record.file_size for record in records) - storages
    if max(storages - _FREE_STORAGE_BYTES, others - _FREE_OTHER_BYTES) > _EXPANSION * size:
        raise TooCostly(f"its {size} bytes would expand to {storages + others}")
    return sizes
