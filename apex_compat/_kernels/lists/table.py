"""Turning lists of tensors into the arrays that a kernel reads.

Each property is read with one ``map`` over a C function. Python looks at single rows only when
something is unusual.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layouts import PLAIN, TYPE_CODES, layout_of
from .memory import is_dense, order_of
from .rule import Column

_data_ptr, _numel = Tensor.data_ptr, Tensor.numel


class Table(NamedTuple):
    """Rows that one kernel can take. ``data`` and ``types`` hold one slot after the other."""

    device: torch.device
    indices: Sequence[int]
    sizes: "array[int]"
    data: "array[int]"
    types: "array[int]"


def tabulate(columns: Sequence[Any], indices: Sequence[int]) -> Table | None:
    """The table of these lists, or None unless the kernels cover all rows, on a single device."""
    first = columns[0]
    data, types, shared = array("Q"), array("B"), None
    for column in columns:
        if column is None:
            data.frombytes(bytes(8 * len(first)))
            types.frombytes(bytes(len(first)))
            continue
        if column is first and data:  # in place
            data += data[: len(first)]
            types += types[: len(first)]
            continue
        classes = set(map(type, column))
        tensors, holes = _without_holes(column, first) if NoneType in classes else (column, [])
        classes.discard(NoneType)
        if not classes <= PLAIN or not (addresses := _addresses(tensors)):
            return None
        layout = layout_of(tensors)
        shared = shared or layout
        if layout is None or shared is None or layout.geometry != shared.geometry:
            return None
        start = len(data)
        data.fromlist(addresses)
        types += layout.types
        for row in holes:
            data[start + row] = types[start + row] = 0
    assert shared is not None
    return Table(shared.geometry.device, indices, shared.geometry.sizes, data, types)


def _without_holes(column: Sequence[Any], first: Sequence[Any]) -> tuple[Any, list[int]]:
    """The list with each row's first tensor standing in for a None, and where it does."""
    tensors = list(column)
    holes = [row for row, tensor in enumerate(column) if tensor is None]
    for row in holes:
        tensors[row] = first[row]
    return tensors, holes


def _addresses(tensors: Sequence[Any]) -> list[int] | None:
    """None unless every tensor has memory. These are never cached."""
    try:
        addresses = list(map(_data_ptr, tensors))
    except RuntimeError:
        return None
    return addresses if all(addresses) else None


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
        if tensor.dtype not in TYPE_CODES:
            return f"dtype {tensor.dtype}"
        if tensor.device != row[0].device:
            return "tensors that belong together are on different devices"
        if not _addresses([tensor]):
            return "tensors without memory"
    alike = all(map(is_dense, row)) and len(set(map(order_of, row))) == 1
    return None if alike else "strided tensors"
