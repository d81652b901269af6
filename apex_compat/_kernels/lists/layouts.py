"""All that a kernel must know of a list of tensors, apart from their addresses.

``p.data = ...`` can change a tensor's size, dtype and strides without a trace, so a remembered
layout is checked against the whole list on every call. That takes one call into torch, where
working it out again takes four for each tensor.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ... import _torch_support
from ..._torch_private import layout_guard
from .memory import is_dense, order_of

#: ``enum Type`` in csrc/common/rule.h, where 0 is an absent tensor.
TYPE_CODES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}
#: Any subclass may give its memory another meaning.
PLAIN = frozenset({Tensor, torch.nn.Parameter})

_MAX_KEYS, _MAX_PER_KEY = 256, 4


class Geometry(NamedTuple):
    """What the lists of one call must share.

    Attributes:
        sizes: the number of elements in each row, as int64.
        orders: the memory order of each row that is not contiguous.
    """

    device: torch.device
    sizes: bytes
    orders: dict[int, object]


class Layout(NamedTuple):
    geometry: Geometry
    types: bytes


_known: dict[tuple[object, ...], list[tuple[Callable[..., bool], Layout]]] = {}


def layout_of(tensors: Sequence[Any]) -> Layout | None:
    """None unless these are plain, dense tensors, on one device and of covered dtypes."""
    first, last = tensors[0], tensors[-1]
    if type(first) not in PLAIN or type(last) not in PLAIN:
        return None
    key = (len(tensors), first.numel(), last.numel(), first.dtype, first.requires_grad, type(first))
    candidates = _known.get(key, [])
    for matches, known in candidates:
        if matches(*tensors):
            return known
    layout = _inspect(tensors)
    if layout is not None and _torch_support.layout_guards.available():
        if len(_known) >= _MAX_KEYS:
            _known.clear()
        _known[key] = [(layout_guard(tensors), layout), *candidates[: _MAX_PER_KEY - 1]]
    return layout


def layout_check(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """A test of whether these tensors still have their present layouts and ``requires_grad``."""
    if tensors and set(map(type, tensors)) <= PLAIN and _torch_support.layout_guards.available():
        return functools.partial(layout_guard(tensors), *tensors)

    def describe() -> list[object]:
        return [
            is_lazy(t) or (t.dtype, t.device, t.shape, t.stride(), t.requires_grad) for t in tensors
        ]

    return functools.partial(lambda before: describe() == before, describe())


def _inspect(tensors: Sequence[Tensor]) -> Layout | None:
    if not all(type(t) in PLAIN and t.layout is torch.strided and not t.is_nested for t in tensors):
        return None
    codes = [TYPE_CODES.get(tensor.dtype, 0) for tensor in tensors]
    devices = set(map(attrgetter("device"), tensors))
    unusual = {row: tensor for row, tensor in enumerate(tensors) if not tensor.is_contiguous()}
    if not all(codes) or len(devices) > 1 or not all(map(is_dense, unusual.values())):
        return None
    sizes = array("q", list(map(Tensor.numel, tensors))).tobytes()
    orders: dict[int, object] = {row: order_of(tensor) for row, tensor in unusual.items()}
    return Layout(Geometry(devices.pop(), sizes, orders), bytes(codes))
