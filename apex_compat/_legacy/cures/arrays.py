"""Arguments that numpy now refuses."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from apex_compat._legacy.cures import INCURABLE
from apex_compat._legacy.targets import Function


def ragged(array: Function, rows: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    return array(rows, object, *args, **kwargs) if dtype is None else INCURABLE


def copy_if_needed(array: Function, *args: Any, **kwargs: Any) -> Any:
    return INCURABLE if kwargs.get("copy") is None else array(*args, **{**kwargs, "copy": None})


def float_count(linspace: Function, start: Any, stop: Any, *args: Any, **kwargs: Any) -> Any:
    count, *rest = args or [kwargs.pop("num", None)]
    is_float = isinstance(count, (float, np.floating))
    return linspace(start, stop, int(count), *rest, **kwargs) if is_float else INCURABLE


def stack_generator(stack: Function, arrays: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_lazy = isinstance(arrays, Iterable) and not isinstance(arrays, list)
    return stack(list(arrays), *args, **kwargs) if is_lazy else INCURABLE


def from_bytes(_: Function, string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
    return np.frombuffer(
        string.encode() if isinstance(string, str) else string, dtype, count
    ).copy()
