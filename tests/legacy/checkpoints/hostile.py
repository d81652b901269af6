"""Files that attack the reader. As a program, loads each under a cap on memory and time."""

import argparse
import collections
import io
import pickle
import random
import resource
import signal
import struct
import sys
import warnings
import zipfile

import numpy
import torch

import apex_compat
from tests.legacy.checkpoints import write_data
from tests.legacy.checkpoints.files import Call, around, rezipped, saved, tar

SPARE_MEMORY = 512 << 20
SECONDS_EACH = 10


def pickles():
    """By name: a pickle, and a part of its refusal."""
    many, huge = 100_000, struct.pack("<Q", 1 << 40)
    colliding = b"".join(pickle.dumps(i * (2**61 - 1), 2)[2:-1] for i in range(1, 20_000))
    deque = b"ccollections\ndeque\nq\x00"
    work, form = "far more work", "in a form that is not plain data"
    return {
        "long bytes": (b"\x8e" + huge + b"x.", "damaged"),
        "long bytearray": (b"\x96" + huge + b"x.", "damaged"),
        "far memo": (b"Nr\xff\xff\xff\x7fh\x00.", "damaged"),
        "empty stack": (b"(R.", "damaged"),
        "extension code": (b"\x82\x01.", "EXT1"),
        "deep tuple as a key": (b"})" + b"\x85" * many + b"Ns.", "nested"),
        "deep deque": (deque + b"h\x00)R" * many + b"a" * (many - 1) + b".", "nested"),
        "deque deepened from the top": (
            deque + b")Rq\x01" + b"h\x01h\x00)Rq\x01a0" * many + b".",
            "nested",
        ),
        "doubling tuple as a key": (b"})" + b"q\x00h\x00\x86" * 80 + b"Ns.", work),
        "colliding keys": (b"\x8f(" + colliding + b"\x90.", work),
        "one list copied often": (
            b"c__builtin__\nlist\nq\x00]("
            + b"N" * many
            + b"e\x85q\x01"
            + b"h\x00h\x01R" * many
            + b".",
            work,
        ),
        "attribute of a class": (b"cargparse\nNamespace\nN}Vhacked\nK\x01s\x86b.", form),
        "attribute of a function": (b"ctorch._utils\n_rebuild_tensor\n}Vhacked\nK\x01sb.", form),
        "item of a class": (b"ccollections\nOrderedDict\nNNs.", form),
        "dotted name": (b"\x8c\x08argparse\x8c\x12Namespace.__init__\x93.", "Namespace.__init__"),
        "import by name": (b"cthis\ns\n.", "this.s"),
        "old instance": (b"(Vx\nibuiltins\nprint\n.", "builtins.print"),
        "control characters": (b"\x8c\x04\x1b[2J\x8c\x01a\x93.", "holds ?[2J.a"),
    }


def values():
    storage = torch.zeros(4)._typed_storage()
    rebuild, hooks = torch._utils._rebuild_tensor_v2, collections.OrderedDict()
    wide = torch.zeros(1, 1, dtype=torch.long).expand(1, 1 << 40)
    begin = numpy.zeros(1).__reduce__()
    forged = Call(numpy.dtype, "O8", False, True, state=(3, "|", None, None, None, -1, -1, 0))
    outside, form = "outside its storage", "in a form that is not plain data"

    def sparse(*parts):
        return Call(torch._utils._rebuild_sparse_tensor, torch.sparse_coo, parts)

    def array(*state):
        return Call(begin[0], *begin[1], state=(1, *state))

    return {
        "large bytearray": (Call(bytearray, 1 << 40), form),
        "large list": (Call(list, range(1 << 40)), form),
        "large tensor": (Call(torch.Tensor, 1 << 40), form),
        "large storage": (Call(torch.UntypedStorage, 1 << 40), form),
        "large ndarray": (Call(numpy.ndarray, (1 << 40,)), form),
        "array without data": (array((1 << 40,), numpy.dtype("f8"), False, b""), form),
        "array of too few objects": (array((9,), numpy.dtype("O"), False, [1]), form),
        "bytes as pointers": (array((1,), forged, False, b"A" * 8), form),
        "array without state": (Call(begin[0], numpy.ndarray, (1 << 40,), b"b"), "no content"),
        "other codec": (Call(pickle.codecs.encode, "x", "bz2"), form),
        "method replaced": (Call(argparse.Namespace, state={"__reduce_ex__": list}), form),
        "size": (Call(rebuild, storage, 0, (5,), (1,), False, hooks), outside),
        "offset": (Call(rebuild, storage, 1 << 40, (1,), (1,), False, hooks), outside),
        "stride": (Call(rebuild, storage, 0, (2, 2), (1, 3), False, hooks), outside),
        "negative stride": (Call(rebuild, storage, 0, (2,), (-1,), False, hooks), outside),
        "wrapping stride": (Call(rebuild, storage, 0, (5,), (1 << 62,), False, hooks), outside),
        "wider dtype": (
            Call(torch._utils._rebuild_tensor_v3, storage, 0, (4,), (1,), False, hooks, torch.long),
            outside,
        ),
        "dtype as flags": (Call(rebuild, storage, 0, (4,), (1,), False, hooks, torch.uint8), form),
        "old tensor": (Call(torch.Tensor, state=(storage, 0, (1 << 30,), (1,))), outside),
        "hook": (Call(rebuild, storage, 0, (4,), (1,), True, {0: list}), form),
        "sparse index": (sparse(torch.tensor([[9]]), torch.ones(1), (3,)), "indices do not fit"),
        "endless indices": (sparse(wide, torch.ones(1).expand(1 << 40), (3,)), "more elements"),
    }


def files():
    for zipped in (True, False):
        for name, (pickled, cause) in pickles().items():
            # The stream is scanned for its end first, which for the long ones only takes time.
            if zipped or len(pickled) < 1000:
                yield name, around(pickled, zipped), cause
        for name, (value, cause) in values().items():
            yield name, saved(value, zipped), cause
    count, large = b"M\xe8\x03", b"\x8a\x06\0\0\0\0\0\x01"
    zipped, stream = saved(torch.zeros(1000)), saved(torch.zeros(1000), zipped=False)
    yield "storage", rezipped(zipped, lambda _, data: data.replace(count, large, 1)), "damaged"
    yield "storage", stream.replace(count, large), "damaged"
    yield "count", stream[:-4008] + struct.pack("<q", 999) + stream[-4000:], "damaged"
    yield "zip bomb", rezipped(around(b"N" * (1 << 24)), compression=zipfile.ZIP_DEFLATED), "expand"
    for change in ({"size": (2, 9)}, {"stride": (1, -1)}, {"offset": 3}, {"part": (4, 3)}):
        yield f"tar {change}", tar(**change), "outside"
    costly = b"})" + b"q\x00h\x00\x86" * 18 + b"Ns0"
    yield "costly header", stream.replace(b"M\xe9\x03.", costly + b"M\xe9\x03.", 1), "more work"
    yield "tar count", tar(count=1 << 40), "damaged"


def mutants(count):
    """Honest files with a few bytes changed. They may load, or fail in any way but a crash."""
    generator = random.Random(0)
    honest = [saved(write_data.values(), zipped, 4) for zipped in (True, False)] + [tar()]
    for index in range(count):
        content = bytearray(honest[index % 3])
        filled = [place for place, byte in enumerate(content) if byte]
        for place in generator.sample(filled, generator.randint(1, 3)):
            content[place] = generator.randrange(256)
        yield bytes(content)


def outcome(content):
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_EACH)  # its signal ends the process
    try:
        torch.load(content if isinstance(content, str) else io.BytesIO(content), "cpu")
    except Exception as error:
        return error
    return None


def main(count):
    warnings.simplefilter("ignore")
    attacks = list(files())
    apex_compat.install()
    with open("/proc/self/statm") as status:
        cap = int(status.read().split()[0]) * resource.getpagesize() + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for name, content, cause in attacks:
        error = outcome(content)
        if not isinstance(error, pickle.UnpicklingError) or cause not in str(error):
            print(f"{name}: {error!r}")
    for start in (b"", b"PK\3\4", pickle.dumps(torch.serialization.MAGIC_NUMBER, 2) + b"c"):
        with open("oversized", "wb") as file:
            file.write(start)
            file.truncate(8 * SPARE_MEMORY)  # a hole, which takes no disk
        if not isinstance(error := outcome("oversized"), pickle.UnpicklingError):
            print(f"oversized {start!r}: {error!r}")
    for index, content in enumerate(mutants(count)):
        error = outcome(content)
        if not isinstance(error, (type(None), pickle.UnpicklingError, UnicodeDecodeError)):
            print(f"mutant {index}: {error!r}")
    assert "this" not in sys.modules and not hasattr(argparse.Namespace, "hacked")
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]))
