"""A family with bugs in it, to test the emulator with."""

from ctypes import c_int32
from pathlib import Path

import torch

from apex_compat._kernels.runtime import Entry, Family, Pointer, pack, struct

BUGS = [
    "none",
    "missing barrier",
    "divergent barrier",
    "shuffle without all lanes",
    "uninitialized shared",
    "plain add across blocks",
    "read past the end",
    "shared past the end",
    "misaligned vector",
    "index overflow",
]
FAMILY = Family("planted", root=Path(__file__).parent)
ARGS = struct("Planted", values=Pointer, total=Pointer, count=c_int32, bug=c_int32)
SUM = Entry("planted_sum", ARGS, threads=64)


def sum_to_150(backend, bug="none", grid=3):
    values, total = torch.arange(1.0, 151.0), torch.zeros(())
    backend.load(FAMILY, [SUM])
    args = pack(ARGS, values=values, total=total, count=150, bug=BUGS.index(bug))
    backend.launch(SUM, args, grid=grid)
    return total.item()
