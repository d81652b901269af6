"""Turning lists of tensors into the arrays that a kernel reads.

Nothing is cached between calls: ``p.data = ...`` changes a tensor's memory, size and dtype without
a trace, and proving a cache right takes the same calls as filling the arrays again. So each
property is read with one ``map`` over a C function, and Python looks at single rows only when
something is unusual.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .memory import is_dense, same_order
from .rule import Column

#: ``enum Type`` in csrc/common/rule.h, where 0 is an absent tensor.
_TYPE_CODES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}
PLAIN = frozenset({Tensor, torch.nn.Parameter})

_dtype, _device, _is_cpu = attrgetter("dtype"), attrgetter("device"), attrgetter("is_cpu")
_data_ptr, _numel, _is_contiguous = Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous


class Table(NamedTuple):
    """Rows that one kernel can take. ``data`` and ``types`` hold one slot after the other."""

    device: torch.device
    indices: Sequence[int]
    sizes: "array[int]"
    data: "array[int]"
    types: "array[int]"


def tabulate(columns: Sequence[Column], indices: Sequence[int]) -> Table | None:
    """The table of these lists, or None unless the kernels cover all rows, on a single device."""
    first: Any = columns[0]
    rows = len(first)
    tensors, holes = _flatten(columns)
    if tensors is None:
        return None
    try:
        data = array("Q", addresses := list(map(_data_ptr, tensors)))
        types = array("B", list(map(_TYPE_CODES.__getitem__, map(_dtype, tensors))))
    except (RuntimeError, KeyError):  # no storage, or a dtype without a code
        return None
    sizes = list(map(_numel, tensors))
    if (
        sizes != sizes[:rows] * (len(tensors) // rows)
        or not all(addresses)
        or not (all(map(_is_cpu, tensors)) or len(set(map(_device, tensors))) == 1)
        or not (all(map(_is_contiguous, tensors)) or _laid_out_alike(tensors, rows))
    ):
        return None
    for hole in holes:
        data[hole] = types[hole] = 0
    for slot, column in enumerate(columns):
        if column is None:
            data[slot * rows : slot * rows] = array("Q", bytes(8 * rows))
            types[slot * rows : slot * rows] = array("B", bytes(rows))
    return Table(first[0].device, indices, array("q", sizes[:rows]), data, types)


def _flatten(columns: Sequence[Any]) -> tuple[list[Tensor] | None, list[int]]:
    """All tensors if they are plain, and the places where a row's first stands in for a None."""
    tensors: list[Any] = []
    holes: list[int] = []
    for column in columns:
        if column is None:
            continue
        start = len(tensors)
        tensors += column
        classes = set(map(type, column))
        if NoneType in classes and start:
            classes.remove(NoneType)
            for row in [row for row, tensor in enumerate(column) if tensor is None]:
                tensors[start + row] = tensors[row]
                holes.append(start + row)
        if not classes <= PLAIN:
            return None, holes
    return tensors, holes


def _laid_out_alike(tensors: Sequence[Tensor], rows: int) -> bool:
    contiguous = map(_is_contiguous, tensors)
    unusual = {place % rows for place, usual in enumerate(contiguous) if not usual}
    return all(_pairs_up(tensors[row::rows]) for row in unusual)


def _pairs_up(row: Sequence[Tensor]) -> bool:
    return is_dense(row[0]) and all(same_order(row[0], tensor) for tensor in row[1:])


def sort_rows(columns: Sequence[Column]) -> tuple[list[Table], dict[str, list[int]]]:
    """A table for each device, and the rows that no kernel covers, by reason."""
    covered: defaultdict[torch.device, list[int]] = defaultdict(list)
    others: defaultdict[str, list[int]] = defaultdict(list)
    for index, entries in enumerate(zip(*(c for c in columns if c is not None), strict=True)):
        row = [tensor for tensor in entries if tensor is not None]
        if len(set(map(_numel, row))) > 1:
            shapes = " and ".join(str(list(tensor.shape)) for tensor in row)
            raise ValueError(f"The tensors at index {index} must be of one size, not {shapes}.")
        if row[0].numel() == 0:
            continue
        if reason := _obstacle(row):
            others[reason].append(index)
        else:
            covered[row[0].device].append(index)
    tables = []
    for indices in covered.values():
        table = tabulate([c and [c[i] for i in indices] for c in columns], indices)
        assert table is not None
        tables.append(table)
    return tables, others


def _obstacle(row: Sequence[Tensor]) -> str | None:
    for tensor in row:
        if type(tensor) not in PLAIN:
            return f"tensor subclass {type(tensor).__name__}"
        if tensor.layout is not torch.strided:
            return f"layout {tensor.layout}"
        if tensor.dtype not in _TYPE_CODES:
            return f"dtype {tensor.dtype}"
        if tensor.device != row[0].device:
            return "tensors that belong together are on different devices"
        if not _has_memory(tensor):
            return "tensors without memory"
    return None if _pairs_up(row) else "strided tensors"


def _has_memory(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False
