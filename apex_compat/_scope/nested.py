"""Casting the tensors inside arguments and results.

A container keeps its type, and its identity when nothing in it changes. The caller's containers
are copied, never edited, and no iterator is consumed.
"""

import copy
import dataclasses
import operator
import types
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from apex_compat._policy import NARROW_DTYPES

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.Size})


class Mapper:
    """Rebuilds a value with ``convert`` applied to each tensor in it.

    With ``to_dtype``, an object of the user's own that has a ``to`` method is cast through it, as
    apex did. The ``to`` of a mapping is never called, since it tends to expect a device. Nor is
    that of a module, which would cast the module in place.
    """

    def __init__(
        self, convert: Callable[[torch.Tensor], torch.Tensor], to_dtype: torch.dtype | None = None
    ) -> None:
        self._convert = convert
        self._to_dtype = to_dtype
        self._casts = 0  # tells whether anything changed: torch.compile cannot trace `is` on lists
        self._open: dict[int, Any] = {}
        self._cyclic: set[int] = set()
        self._copies: list[tuple[Any, Any, Any]] = []

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            converted = self._convert(value)
            self._casts += converted is not value
            return converted
        if type(value) in _ATOMS or isinstance(value, (type, nn.Module, types.ModuleType)):
            return value
        if isinstance(value, (tuple, set, frozenset)):
            return self._rebuilt(value)
        if isinstance(value, (dict, list, deque, UserList)):
            return self._copied(value)
        if isinstance(value, Mapping):
            return self._copied(value) if getattr(value, "__dict__", None) else self._remade(value)
        if _is_dataclass(value) or isinstance(value, types.SimpleNamespace):
            return self._copied(value)
        if self._to_dtype is not None and callable(getattr(type(value), "to", None)):
            self._casts += 1
            return value.to(self._to_dtype)
        return value

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Convert a call's arguments. This is faster than ``self((args, kwargs))``."""
        return tuple([self(arg) for arg in args]), {key: self(arg) for key, arg in kwargs.items()}

    def write_back(self) -> None:
        """Repeat on the caller's containers whatever was done to our copies of them."""
        if not self._copies:
            return
        originals = {id(clone): original for original, clone, _ in self._copies}
        for original, clone, given in self._copies:
            now = {(write, place): item for write, place, item in _slots(clone)}
            if isinstance(clone, (list, deque)) and len(now) != len(given):
                before = dict(zip(map(id, given.values()), original, strict=False))
                original.clear()
                original.extend(before.get(id(item), item) for item in clone)
                continue
            for write, place in given.keys() - now.keys():
                (operator.delitem if write is _set_item else object.__delattr__)(original, place)
            for (write, place), item in now.items():
                if (write, place) not in given or item is not given[write, place]:
                    write(original, place, originals.get(id(item), item))

    def _rebuilt(self, value: Any) -> Any:
        casts, items = self._casts, [self(item) for item in value]
        if self._casts == casts:
            return value
        if type(value) is tuple:
            return tuple(items)
        if isinstance(value, tuple) and not hasattr(value, "n_fields"):  # not torch.max's result
            rebuilt = tuple.__new__(
                type(value), items
            )  # a subclass's constructor may take anything
            if hasattr(value, "__dict__"):
                vars(rebuilt).update(self(vars(value)))
            return rebuilt
        return type(value)(items)

    def _remade(self, value: Mapping[Any, Any]) -> Any:
        casts, items = self._casts, {key: self(item) for key, item in value.items()}
        return value if self._casts == casts else type(value)(items)  # type: ignore[call-arg]

    def _copied(self, value: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._traceable(value)
        key = id(value)
        if key in self._open:
            self._cyclic.add(key)
            self._casts += self._open[key] is not value
            return self._open[key]
        self._open[key] = value
        try:
            changes = list(self._changes(value))
            if not changes:
                return value
            clone = self._open[key] = _shallow_copy(value)
            if key in self._cyclic:  # map it again, so that its cycles lead to the copy
                changes = list(self._changes(value))
        finally:
            del self._open[key]
        for write, place, item in changes:
            write(clone, place, item)
        self._copies.append((value, clone, {(w, place): item for w, place, item in _slots(clone)}))
        return clone

    def _traceable(self, value: Any) -> Any:
        """Like `_copied`, by constructors, since torch.compile cannot trace ``id`` or ``copy``."""
        if _is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value) if field.init]
            casts, fields = self._casts, {name: self(getattr(value, name)) for name in names}
            return value if self._casts == casts else type(value)(**fields)  # type: ignore[operator]
        if isinstance(value, (defaultdict, types.SimpleNamespace)):
            return torch.compiler.disable(self._copied)(value)
        return self._remade(value) if isinstance(value, Mapping) else self._rebuilt(value)

    def _changes(self, value: Any) -> Iterator[tuple[Any, Any, Any]]:
        for write, place, item in _slots(value):
            casts, converted = self._casts, self(item)
            if self._casts != casts:
                yield write, place, converted


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _shallow_copy(value: Any) -> Any:
    ordered = isinstance(value, (OrderedDict, defaultdict))
    if not isinstance(value, dict) or ordered or not hasattr(type(value), "__getattr__"):
        return copy.copy(value)
    # In a dict that exposes its keys as attributes, __getattr__ tends to break copy.copy.
    clone = dict.__new__(type(value))
    dict.update(clone, value)
    if type(value).__dictoffset__:
        vars(clone).update(vars(value))
    return clone


def _set_item(mapping: dict[Any, Any], key: Any, item: Any) -> None:
    (OrderedDict if isinstance(mapping, OrderedDict) else dict).__setitem__(mapping, key, item)


def _slots(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each item and attribute, with a setter that a frozen or checking subclass cannot refuse."""
    if isinstance(value, dict):
        yield from ((_set_item, key, item) for key, item in dict.items(value))
    elif isinstance(value, (list, deque)):
        write = list.__setitem__ if isinstance(value, list) else deque.__setitem__
        yield from ((write, index, item) for index, item in enumerate(value))
    if type(value) not in (dict, list):
        attributes = dict(vars(value)) if type(value).__dictoffset__ else {}
        if _is_dataclass(value) and not attributes:  # it has slots
            attributes = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        yield from ((object.__setattr__, name, item) for name, item in attributes.items())


def floats_to(dtype: torch.dtype) -> Mapper:
    """apex's cast at a model's boundary: floating tensors of any width, and objects with ``to``."""
    return Mapper(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, dtype)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """fp32 for a 16-bit tensor, complex64 for a complex one of those, and any other as it is."""
    if tensor.dtype not in NARROW_DTYPES:
        return tensor
    return tensor.to(torch.complex64) if tensor.is_complex() else tensor.float()


def saturated(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor with its finite values brought into the range of ``dtype``."""
    limit = torch.finfo(dtype).max
    return tensor.where(tensor.isinf(), tensor.clamp(-limit, limit))


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    Mapper(note)(value)
    return found
