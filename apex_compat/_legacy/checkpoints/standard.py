"""Builders for the standard library's containers and values, configs, and apex's loss scalers."""

import argparse
import array
import codecs
import collections
import copyreg
import datetime
import functools
import importlib
import pathlib
import types
from collections.abc import Callable
from typing import Any

import torch

from apex_compat._catalog import names
from apex_compat._legacy.checkpoints.objects import Allowed, Objects, require

__all__ = ["lookup"]

#: Dicts with attributes. Their packages are imported only for a file that holds one.
_CONFIGS = ("yacs.config.CfgNode", "easydict.EasyDict")
_SCALERS = (
    "apex.amp.scaler.LossScaler",
    "apex.fp16_utils.loss_scaler.DynamicLossScaler",
    "apex.fp16_utils.loss_scaler.LossScaler",
)
_RECORDS = (
    *(argparse.Namespace, types.SimpleNamespace),
    *(collections.ChainMap, collections.UserDict, collections.UserList),
)
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.WindowsPath)
_LONGEST_PATH = 1 << 15
_NUMBERS = (int, float, bool, type(None))


def lookup(name: str) -> Allowed | None:
    if name in _CONFIGS:
        return _record(_imported(name))
    if (apex_name := names.to_apex(name)) in _SCALERS:
        return _record(_imported(str(names.to_compat(apex_name))), _set_scaler_state)
    return _table().get(name)


def _imported(name: str) -> type:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


@functools.cache
def _table() -> dict[str, Allowed]:
    rows = [
        *(Allowed(kind) for kind in (bool, int, float, str, object)),  # defaultdict's factories
        *(Allowed(kind, functools.partial(_sequence, kind)) for kind in (list, tuple)),
        *(Allowed(kind, functools.partial(_binary, kind)) for kind in (bytes, bytearray)),
        Allowed(set, _set),
        Allowed(frozenset, lambda objects, *args: frozenset(_set(objects, *args))),
        Allowed(dict, functools.partial(_mapping, dict)),
        *(
            Allowed(kind, functools.partial(_mapping, kind), Objects.set_attributes)
            for kind in (collections.OrderedDict, collections.Counter)
        ),
        Allowed(collections.defaultdict, lambda _, factory=None: collections.defaultdict(factory)),
        Allowed(collections.deque, _deque),
        Allowed(array.array, _array),
        *(_record(kind) for kind in _RECORDS),
        *(_of_numbers(kind) for kind in (complex, range, datetime.timedelta)),
        Allowed(slice, lambda _, *bounds: slice(*bounds)),
        *(
            Allowed(kind, functools.partial(_moment, kind))
            for kind in (datetime.date, datetime.datetime, datetime.time)
        ),
        Allowed(datetime.timezone, lambda _, *args: datetime.timezone(*args)),
    ]
    table = {f"{row.value.__module__}.{row.value.__name__}": row for row in rows}
    for kind in _PATHS:
        for module in ("pathlib", "pathlib._local"):  # Python 3.13 has them in the second
            table[f"{module}.{kind.__name__}"] = Allowed(kind, functools.partial(_path, kind))
    rebuild_array: Any = array.array("b").__reduce_ex__(3)[0]
    return table | {
        "builtins.Ellipsis": Allowed(...),
        "_codecs.encode": Allowed(codecs.encode, _encode),
        "copyreg._reconstructor": Allowed(vars(copyreg)["_reconstructor"], _reconstruct),
        "array._array_reconstructor": Allowed(
            rebuild_array, lambda _, *args: rebuild_array(array.array, *args[1:])
        ),
    }


def _record(kind: Any, set_state: Callable[..., None] = Objects.set_attributes) -> Allowed:
    """A class whose instances are only their attributes and items. None of its own code runs."""
    return Allowed(kind, lambda _: kind.__new__(kind), set_state)


def _set_scaler_state(objects: Objects, scaler: Any, state: Any) -> None:
    require(all(isinstance(value, (*_NUMBERS, torch.Tensor)) for value in dict.values(state)))
    if hasattr(type(scaler), "__setstate__"):
        scaler.__setstate__({objects.text(name): value for name, value in dict.items(state)})
    else:
        objects.set_attributes(scaler, state)


def _reconstruct(objects: Objects, kind: Any, base: Any, items: Any) -> Any:
    """How protocols 0 and 1 make an instance."""
    require(isinstance(kind, type) and (base is dict or (base is object and items is None)))
    instance = objects.call(kind, (), new=True)
    if base is dict:
        objects.set_items(instance, list(dict.keys(items)), list(dict.values(items)))
    return instance


def _listed(items: Any) -> Any:
    """Not any iterable will do: a range of 10**18 takes a few bytes."""
    require(type(items) in (list, tuple))
    return items


def _sequence(kind: type, objects: Objects, items: Any = ()) -> Any:
    return kind(_listed(items))


def _set(objects: Objects, items: Any = ()) -> set[Any]:
    result: set[Any] = set()
    objects.add(result, _listed(items))
    return result


def _mapping(kind: type, objects: Objects, items: Any = ()) -> Any:
    pairs = items.items() if type(items) is dict else [_listed(pair) for pair in _listed(items)]
    result = kind()
    objects.limits.holding(result)
    objects.set_items(result, [key for key, _ in pairs], [value for _, value in pairs])
    return result


def _deque(objects: Objects, items: Any = (), maxlen: Any = None) -> Any:
    return collections.deque(_listed(items), maxlen)


def _array(objects: Objects, code: Any, items: Any = ()) -> Any:
    return array.array(objects.text(code), _listed(items))


def _binary(kind: type, objects: Objects, data: Any = b"", encoding: Any = "latin-1") -> Any:
    return kind(_encode(objects, data, encoding))


def _encode(objects: Objects, data: Any, encoding: Any) -> bytes:
    """How protocol 2 writes bytes. Other codecs would import modules, and some expand the data."""
    require(objects.text(encoding) in ("latin1", "latin-1"))
    return data.encode("latin-1") if type(data) is str else objects.binary(data)


def _of_numbers(kind: type) -> Allowed:
    def build(objects: Objects, *numbers: Any) -> Any:
        # A range divides its bounds, which takes quadratic time for huge integers.
        require(all(type(number) in _NUMBERS for number in numbers))
        require(all(number.bit_length() <= 1024 for number in numbers if type(number) is int))
        return kind(*numbers)

    return Allowed(kind, build)


def _moment(kind: type, objects: Objects, packed: Any, *zone: Any) -> Any:
    moment = kind(bytes(objects.binary(packed)), *zone)
    moment.replace()  # the packed form is taken on faith, and this checks each field
    return moment


def _path(kind: type, objects: Objects, *parts: Any) -> Any:
    require(all(type(part) is str for part in parts) and sum(map(len, parts)) < _LONGEST_PATH)
    return kind(*parts)
