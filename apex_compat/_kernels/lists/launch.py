"""Handing a table of tensors to ``csrc/cpu/lists.h`` or ``csrc/cuda/lists.cuh``."""

from array import array
from ctypes import c_int32, c_int64, c_uint8
from itertools import accumulate
from typing import Any

import torch

from ..runtime import Backend, Entry, Pointer, pack, struct
from .rule import Call, Rule
from .table import Table

#: ``kChunk`` in cuda/lists.cuh: the elements that one block takes.
CHUNK = 16384

_CHANNELS = struct("Channels", skip=Pointer, overflow=Pointer, totals=Pointer)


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
        self.entries = [self._on_cpu, self._on_cuda, *([self._finish] if rule.totals else [])]

    def launch(self, backend: Backend, table: Table, call: Call) -> None:
        """Run the rule. Every tensor of ``call`` is on the table's device."""
        rule = pack(self._rule.args, **call.args)
        channels = tuple([t if t is None else t.data_ptr() for t in call[1:]])
        if backend.target == "cpu":
            self._launch_on_cpu(backend, table, rule, channels)
            return
        for start in range(0, len(table.sizes), self._capacity):
            self._launch_on_cuda(backend, table, start, self._on_cuda.args(rule, channels))

    def _launch_on_cpu(self, backend: Backend, table: Table, rule: Any, channels: Any) -> None:
        indices = None if isinstance(table.indices, range) else array("i", table.indices)
        arrays = (table.sizes, indices, table.data, table.types)
        addresses = [values and values.buffer_info()[0] for values in arrays]
        backend.launch(
            self._on_cpu, self._on_cpu.args(rule, channels, *addresses, len(table.sizes))
        )

    def _launch_on_cuda(self, backend: Backend, table: Table, start: int, args: Any) -> None:
        """Launch as many rows from ``start`` as fit into one kernel's argument."""
        sizes = table.sizes[start : start + self._capacity]
        rows = args.rows = len(sizes)
        *first_blocks, blocks = accumulate([-(-size // CHUNK) for size in sizes], initial=0)
        _fill(args.sizes, sizes)
        _fill(args.first_block, array("i", first_blocks))
        _fill(args.indices, array("i", table.indices[start : start + rows]))
        for slot, at in enumerate(range(start, len(table.data), len(table.sizes))):
            _fill(args.data[slot], table.data[at : at + rows])
            _fill(args.types[slot], table.types[at : at + rows])
        if not self._rule.totals:
            backend.launch(self._on_cuda, args, grid=blocks)
            return
        # Safe to free on return: torch hands this memory only to later work on the same stream.
        partials = torch.empty(blocks, self._rule.totals, dtype=torch.int32, device=table.device)
        args.partials = partials.data_ptr()
        backend.launch(self._on_cuda, args, grid=blocks)
        backend.launch(self._finish, args, grid=rows)


def _fill(field: Any, values: "array[int]") -> None:
    content = memoryview(values).cast("B")
    memoryview(field).cast("B")[: len(content)] = content
