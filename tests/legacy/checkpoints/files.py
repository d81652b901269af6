"""Makes checkpoints that no run has saved, and compares what comes back."""

import collections
import io
import pickle
import struct
import tarfile
import zipfile

import numpy
import pytest
import torch
from torch import save as unrecorded_save  # imported before any installation patches it

needs_guard = pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.load unpickles anything")
each_format = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "stream"])


class RunsCode:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


class Call:
    """Is pickled as any call, with any state."""

    def __init__(self, function, *args, state=None):
        self.reduced = function, args, state

    def __reduce__(self):
        return self.reduced


def saved(value, zipped=True, protocol=2):
    file = io.BytesIO()
    unrecorded_save(value, file, pickle, protocol, zipped)
    return file.getvalue()


def loaded(content, *args, **options):
    return torch.load(io.BytesIO(content), *args, **options)


def rezipped(content, edit=lambda name, data: data, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(file, "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, edit(name.partition("/")[2], old.read(name)))
    return file.getvalue()


def around(pickled, zipped=True):
    """A checkpoint with this pickle and no storage."""
    if zipped:
        return rezipped(saved(None), lambda name, data: pickled if name == "data.pkl" else data)
    return saved(None, zipped=False).replace(b"\x80\x02N.", pickled)


def tar(value=None, size=(2, 2), stride=(1, 2), offset=1, count=6, part=(2, 3)):
    """The format of torch 0.1: six floats, a part of them, and a tensor on each."""

    def pickles(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    def tensor(key, storage, size, stride, offset):
        numbers = struct.pack(
            f"<i4s{2 * len(size) + 1}q", len(size), b"junk", *size, *stride, offset
        )
        return pickles((key, storage, torch.FloatTensor)) + numbers

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return {"WEIGHT": "30", "BIAS": "40"}.get(value) if isinstance(value, str) else None

    parameter = Call(torch.nn.Parameter, state=("WEIGHT", None, None, True, False))
    main = io.BytesIO()
    Pickler(main, 2).dump(value or collections.OrderedDict(weight=parameter, bias="BIAS"))
    members = {
        "sys_info": pickles({"protocol_version": 1000, "little_endian": True}),
        "pickle": main.getvalue(),
        "tensors": pickles(2) + tensor(30, 10, size, stride, offset) + tensor(40, 20, [3], [1], 0),
        "storages": pickles(1, (10, "cpu", torch.FloatStorage))
        + struct.pack("<q6f", count, *range(6))
        + pickles([(20, 10, *part)]),
    }
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5  # a fraction takes an extended header
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def described(value):
    """Everything that is observable of a value, in a form that ``==`` compares."""
    if isinstance(value, type):
        return value
    attributes = described(vars(value)) if getattr(value, "__dict__", None) else None
    if isinstance(value, torch.Tensor):
        content = repr(value), value.dtype, value.device
        if value.layout is torch.strided and not value.is_nested:
            content += value.shape, value.stride(), value.storage_offset(), value.is_conj()
    elif isinstance(value, numpy.ndarray):
        flags = value.flags.f_contiguous, value.flags.writeable
        content = repr(value), value.dtype, value.dtype.isalignedstruct, flags
    elif isinstance(value, dict):
        content = getattr(value, "default_factory", 0), {k: described(v) for k, v in value.items()}
    elif isinstance(value, (list, tuple)):
        content = [described(item) for item in value]
    else:
        content = value
    return type(value), content, attributes
