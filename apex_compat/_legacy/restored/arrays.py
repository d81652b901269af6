"""Helpers that numpy 2 removed."""

import functools
from typing import Any

import numpy as np

__all__ = ["asfarray", "cast", "issubsctype", "sctypes"]

sctypes = {
    "int": [np.int8, np.int16, np.int32, np.int64],
    "uint": [np.uint8, np.uint16, np.uint32, np.uint64],
    "float": [np.float16, np.float32, np.float64, np.longdouble],
    "complex": [np.complex64, np.complex128, np.clongdouble],
    "others": [bool, object, bytes, str, np.void],
}


class _Cast:
    def __getitem__(self, dtype: Any) -> Any:
        return functools.partial(np.array, dtype=dtype)


cast = _Cast()


def asfarray(a: Any, dtype: Any = np.float64) -> Any:
    return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else np.float64)


def issubsctype(arg1: Any, arg2: Any) -> bool:
    """Unlike ``issubdtype``, it takes arrays too."""
    return np.issubdtype(*(x.dtype if isinstance(x, np.ndarray) else x for x in (arg1, arg2)))
