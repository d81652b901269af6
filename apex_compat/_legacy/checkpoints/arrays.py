"""Builders for numpy's dtypes, arrays and scalars.

numpy believes a pickled state: a forged one makes it read bytes as pointers to objects. So no state
is handed to it. Each dtype and array is made anew through the public constructors.
"""

import functools
import math
import re
from typing import Any

import numpy

from apex_compat._legacy.checkpoints.objects import Allowed, Objects, Unfinished, require

__all__ = ["lookup"]

_MOST_DIMENSIONS = 64


def lookup(name: str) -> Allowed | None:
    return _table().get(name.replace("numpy.core.", "numpy._core.", 1))


@functools.cache
def _table() -> dict[str, Allowed]:
    # The functions that rebuild values are private, and have moved between releases.
    example = numpy.zeros(1)
    kinds = {numpy.dtype(code).type for code in numpy.typecodes["All"]}
    return {f"numpy.{kind.__name__}": Allowed(kind) for kind in kinds} | {
        "numpy.bool_": Allowed(numpy.bool_),
        "numpy.ndarray": Allowed(numpy.ndarray),
        "numpy.dtype": Allowed(numpy.dtype, _begin_dtype),
        "numpy._core.multiarray._reconstruct": Allowed(example.__reduce__()[0], _begin_array),
        "numpy._core.multiarray.scalar": Allowed(example[0].__reduce__()[0], _scalar),
        "numpy._core.numeric._frombuffer": Allowed(example.__reduce_ex__(5)[0], _from_buffer),
    }


def _begin_dtype(objects: Objects, code: Any, align: Any = False, copy: Any = True) -> Unfinished:
    code = objects.text(code)
    require(re.fullmatch(r"[biufcSUVOMm]\d{1,9}", code))
    return Unfinished(lambda state: _dtype(objects, code, *_tuple(state)))


def _dtype(objects: Objects, code: str, version: Any, order: Any, *state: Any) -> Any:
    subarray, names, fields, _size, alignment, _flags, *metadata = state
    order = objects.text(order)
    require(order in ("<", ">", "|", "="))
    if code[0] == "O":
        return numpy.dtype(object)
    if code[0] in "Mm":
        extra, (unit, count, *_) = _tuple(metadata[0])[0], _tuple(metadata[0][1])
        unit = objects.text(unit)
        require(not extra and re.fullmatch("[A-Za-z]{1,7}", unit) and type(count) is int)
        return numpy.dtype(order + code + ("" if unit == "generic" else f"[{count}{unit}]"))
    if subarray is not None:
        base, shape = _tuple(subarray)
        require(_is_flat(base) and base.subdtype is None)
        result = numpy.dtype((base, _shape(shape)))
    elif names is not None:
        result = _record(objects, _tuple(names), fields, int(code[1:]), alignment)
    else:
        result = numpy.dtype(order + code)
    if metadata and metadata[0] is not None:
        require(type(metadata[0]) is dict and all(type(key) is str for key in metadata[0]))
        objects.limits.copying(metadata)
        return numpy.dtype(result, metadata=metadata[0])
    return result


def _record(objects: Objects, names: Any, fields: Any, size: int, alignment: Any) -> Any:
    require(type(fields) is dict and all(type(name) in (str, bytes) for name in names))
    objects.limits.copying(names)
    columns = [_tuple(fields[name]) for name in names]
    require(all(_is_flat(kind) and type(offset) is int for kind, offset in columns))
    # Fields that overlap would each be copied, at a cost beyond the array's size.
    require(type(alignment) is int and sum(kind.itemsize or 1 for kind, _ in columns) <= size)
    layout: Any = {
        "names": [objects.text(name) for name in names],
        "formats": [kind for kind, _ in columns],
        "offsets": [offset for _, offset in columns],
        "itemsize": size,
    }
    return numpy.dtype(layout, align=alignment > 1)


def _is_flat(dtype: Any) -> bool:
    return isinstance(dtype, numpy.dtype) and dtype.base.names is None and not dtype.hasobject


def _tuple(value: Any) -> tuple[Any, ...]:
    require(type(value) is tuple)
    return value


def _shape(shape: Any) -> tuple[int, ...]:
    require(len(_tuple(shape)) <= _MOST_DIMENSIONS)
    require(all(type(length) is int and 0 <= length < 1 << 63 for length in shape))
    return shape


def _begin_array(objects: Objects, kind: Any, shape: Any, code: Any) -> Unfinished:
    require(kind is numpy.ndarray)
    return Unfinished(lambda state: _array(objects, *_tuple(state)[-4:]))


def _array(objects: Objects, shape: Any, dtype: Any, fortran: Any, data: Any) -> Any:
    require(isinstance(dtype, numpy.dtype) and type(fortran) in (bool, int))
    if dtype.kind != "O":
        array = _from_buffer(objects, data, dtype, shape, "F" if fortran else "C")
        # numpy's own unpickling gives this machine's byte order too.
        return array if dtype.names else array.astype(dtype.newbyteorder("="), copy=False)
    require(type(data) is list and len(data) == math.prod(_shape(shape)))
    array = numpy.empty(len(data), object)
    for index, item in enumerate(data):
        array[index] = item
    return array.reshape(shape).copy("F" if fortran else "C")


def _from_buffer(
    objects: Objects, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None
) -> Any:
    require(isinstance(dtype, numpy.dtype) and not dtype.hasobject and dtype.subdtype is None)
    data, count = objects.binary(data), math.prod(_shape(shape))
    require(len(data) == count * dtype.itemsize and count <= len(data))
    if axes is not None:  # contiguous in another order of its axes
        return numpy.ndarray(shape, dtype, data).transpose(_shape(axes)).copy("K")
    require(type(order) is str)
    return numpy.ndarray(shape, dtype, data, order=order).copy("K")


def _scalar(objects: Objects, dtype: Any, data: Any) -> Any:
    if isinstance(dtype, numpy.dtype) and dtype.kind in "SU" and not dtype.itemsize:
        return dtype.type()
    return _from_buffer(objects, data, dtype, (), "C")[()]
