"""Turning lists of tensors into the arrays that a kernel reads.

Each property is read with one ``map`` over a C function. Python looks at single rows only when
something is unusual.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layouts import PLAIN, TYPE_CODES, Geometry, layout_of
from .memory import is_dense, order_of
from .rule import Column

_data_ptr, _numel = Tensor.data_ptr, Tensor.numel


class Table(NamedTuple):
    """Rows that one kernel can take. Each ``bytes`` is a C array, and is empty for an absent list.

    Attributes:
        indices: the rows' places in the caller's lists.
        sizes: int64.
        data, types: for each slot, the addresses and the `TYPE_CODES` of its tensors.
    """

    device: torch.device
    indices: range | tuple[int, ...]
    sizes: bytes
    data: Sequence[bytes]
    types: tuple[bytes, ...]


class Inspected(list[Tensor]):
    """A list whose tensors are looked at only once, for several launches.

    It holds their addresses, so no code that could move them may run while it is in use.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors)
        self.found = _inspect(tensors) if tensors else None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Inspected, (list(self),)  # copies of the tensors have other addresses


def tabulate(columns: Sequence[Any], indices: range | tuple[int, ...]) -> Table | None:
    """The table of these lists, or None unless the kernels cover all rows, on a single device."""
    first = columns[0]
    data: list[bytes] = []
    types: list[bytes] = []
    shared = None
    for column in columns:
        if column is None:
            addresses = codes = b""
        elif column is first and data:  # in place
            addresses, codes = data[0], types[0]
        else:
            found = column.found if type(column) is Inspected else _inspect(column)
            found = found or _inspect_with_holes(column, first)
            if found is None or found[0] != (shared := shared or found[0]):
                return None
            _, addresses, codes = found
        data.append(addresses)
        types.append(codes)
    assert shared is not None
    return Table(shared.device, indices, shared.sizes, data, tuple(types))


def _inspect(tensors: Sequence[Any]) -> tuple[Geometry, bytes, bytes] | None:
    """The geometry, addresses and type codes of a list that a kernel can take."""
    layout = layout_of(tensors)
    if layout is None or not (addresses := _addresses(tensors)):
        return None
    return layout.geometry, struct.pack(f"{len(addresses)}Q", *addresses), layout.types


def _inspect_with_holes(column: Any, first: Any) -> tuple[Geometry, bytes, bytes] | None:
    """The same for a list with None in some rows, whose addresses and codes are then zero."""
    holes = [row for row, tensor in enumerate(column) if tensor is None]
    filled = (other if own is None else own for own, other in zip(column, first, strict=True))
    if not holes or (found := _inspect(list(filled))) is None:
        return None
    addresses, codes = array("Q", found[1]), bytearray(found[2])
    for row in holes:
        addresses[row] = codes[row] = 0
    return found[0], addresses.tobytes(), bytes(codes)


def _addresses(tensors: Sequence[Any]) -> list[int] | None:
    """None unless every tensor has memory. Addresses are read anew for each call."""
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
        table = tabulate([c and [c[i] for i in indices] for c in columns], tuple(indices))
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
