"""Handing a table of tensors to ``csrc/cpu/lists.h`` or ``csrc/cuda/lists.cuh``."""

import functools
from array import array
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_uint8, sizeof
from itertools import accumulate
from struct import Struct
from typing import Any, NamedTuple

import torch

from ..runtime import Backend, Entry, Pointer, pack, struct
from .rule import Call, Fold, Rule
from .table import Table

#: ``kChunk`` in cuda/lists.cuh: the elements that one block takes.
CHUNK = 16384

_CHANNELS = struct("Channels", skip=Pointer, overflow=Pointer, totals=Pointer)


class _Part(NamedTuple):
    """The rows that fit into one CUDA launch, and all of its argument that their layouts decide."""

    addresses: slice
    rows: int
    blocks: int
    sizes: bytes
    after_data: bytes


class Launcher:
    """The entries of one rule, and the packing of their arguments."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        name, slots = rule.args.__name__, len(rule.names)
        head = {"rule": rule.args, "channels": _CHANNELS}
        arrays = dict.fromkeys(["sizes", "indices", "data", "types"], Pointer)
        lists = struct(f"Lists<{name}>", **head, **arrays, rows=c_int32)
        rows = self._capacity = 3840 // (9 * slots + 16)
        table = struct(
            f"Table<{name}>",
            **head,
            partials=Pointer,
            sizes=c_int64 * rows,
            data=Pointer * rows * slots,
            first_block=c_int32 * rows,
            indices=c_int32 * rows,
            rows=c_int32,
            types=c_uint8 * rows * slots,
        )
        self._on_cpu = Entry(f"apply<{name}>", lists, only="cpu")
        self._on_cuda = Entry(f"apply<{name}>", table, only="cuda")
        self._finish = Entry(f"finish<{name}>", table, threads=64, only="cuda")
        self._needs_finish = bool(rule.totals) and rule.fold is not Fold.WRAPPING_SUM
        self.entries = [self._on_cpu, self._on_cuda, *[self._finish] * self._needs_finish]
        self._head = struct(f"Head<{name}>", **head)
        # Each "s" is padded with zeros to its length, which leaves the unused rows empty.
        lengths = [table.sizes.offset, table.sizes.size, *[8 * rows] * slots]
        lengths.append(sizeof(table) - table.first_block.offset)
        self._fill = Struct("".join(f"{length}s" for length in lengths)).pack_into
        self._parts = functools.lru_cache(maxsize=256)(self._split)

    def launch(self, backend: Backend, table: Table, call: Call) -> None:
        """Run the rule. Every tensor of ``call`` is on the table's device."""
        rule = pack(self._rule.args, **call.args)
        channels = tuple([t if t is None else t.data_ptr() for t in call[1:]])
        if backend.target == "cpu":
            self._launch_on_cpu(backend, table, rule, channels)
            return
        head, args = bytes(self._head(rule, channels)), self._on_cuda.args()
        for part in self._parts(table.indices, table.sizes, table.types):
            data = [addresses[part.addresses] for addresses in table.data]
            self._fill(args, 0, head, part.sizes, *data, part.after_data)
            if not self._needs_finish:
                backend.launch(self._on_cuda, args, grid=part.blocks)
                continue
            # Safe to free on return: torch hands this memory only to later work on the same stream.
            shape = (part.blocks, self._rule.totals)
            partials = torch.empty(shape, dtype=torch.float32, device=table.device)
            args.partials = partials.data_ptr()
            backend.launch(self._on_cuda, args, grid=part.blocks)
            backend.launch(self._finish, args, grid=part.rows)

    def _launch_on_cpu(self, backend: Backend, table: Table, rule: Any, channels: Any) -> None:
        rows = len(table.indices)
        arrays = (
            array("q", table.sizes),
            None if isinstance(table.indices, range) else array("i", table.indices),
            array("Q", b"".join([each or bytes(8 * rows) for each in table.data])),
            array("B", b"".join([each or bytes(rows) for each in table.types])),
        )
        addresses = [values and values.buffer_info()[0] for values in arrays]
        backend.launch(self._on_cpu, self._on_cpu.args(rule, channels, *addresses, rows))

    def _split(self, indices: Sequence[int], sizes: bytes, types: tuple[bytes, ...]) -> list[_Part]:
        parts, layout = [], self._on_cuda.args
        for start in range(0, len(indices), self._capacity):
            stop = min(start + self._capacity, len(indices))
            args, rows, words = layout(), stop - start, slice(8 * start, 8 * stop)
            blocks = [-(-size // CHUNK) for size in array("q", sizes[words])]
            args.rows = rows
            args.first_block[:rows] = list(accumulate(blocks[:-1], initial=0))
            args.indices[:rows] = indices[start:stop]
            for slot, codes in enumerate(types):
                args.types[slot][:rows] = codes[start:stop] or bytes(rows)
            after_data = bytes(args)[layout.first_block.offset :]
            parts.append(_Part(words, rows, sum(blocks), sizes[words], after_data))
        return parts
