"""``torch.load`` for old checkpoints: plain data by default, and anything once they are trusted."""

import argparse
import datetime
import functools
import importlib
import pathlib
import pickle
import re
import types
from typing import Any

import torch

from apex_compat._catalog import names
from apex_compat._legacy.hooks import Hooks

__all__ = ["install"]

_SCALERS = (
    "apex.amp.scaler.LossScaler",
    "apex.fp16_utils.loss_scaler.DynamicLossScaler",
    "apex.fp16_utils.loss_scaler.LossScaler",
)
_PICKLE_MODULE_POSITION = 2


def install(hooks: Hooks, trusted: bool) -> None:
    if torch.__version__ < "2.6":
        return  # torch.load still unpickles anything, as it did for apex
    original = torch.load
    allow_plain_data = functools.cache(functools.partial(_allow_plain_data, hooks))

    @functools.wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        has_pickle_module = len(args) > _PICKLE_MODULE_POSITION or kwargs.get("pickle_module")
        undecided = kwargs.get("weights_only") is None and not has_pickle_module
        if undecided and trusted:
            return original(*args, **{**kwargs, "weights_only": False})
        allow_plain_data()
        try:
            return original(*args, **kwargs)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if undecided and "weights_only" in str(error):
                file = args[0] if args else kwargs["f"]
                raise type(error)(_explain(file, str(error))) from None
            raise

    hooks.patch(torch, "load", load)
    hooks.patch(torch.serialization, "load", load)


def _explain(file: object, error: str) -> str:
    refused = re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'>", error)
    if refused:
        cause = f"it holds {refused[1] or refused[2]}, which is not plain data"
    elif "not in the zipfile format" in error:
        cause = f"torch {torch.__version__} cannot check a file in the format before torch 1.6"
    else:
        detail = re.search(
            r"Unsupported operand \d+|legacy \.tar format|TorchScript archives", error
        )
        cause = (
            f"it is damaged, or is not plain data ({detail[0] if detail else 'unknown content'})"
        )
    name = getattr(file, "name", "a stream") if hasattr(file, "read") else file
    return (
        f"torch.load refused {name}: "
        f"{cause}. If you trust the file, pass --trust-checkpoints to `apex-compat run`, or "
        "trust_checkpoints=True to install(). That restores full unpickling, with which a "
        "checkpoint can run arbitrary code on this machine."
    )


def _allow_plain_data(hooks: Hooks) -> None:
    """Done at the first load, since it imports amp."""
    allowed = torch.serialization.get_safe_globals()
    wanted = [*_standard_library(), *_numpy(), *_scalers()]
    new = [item for item in wanted if item not in allowed]
    hooks.enter_context(torch.serialization.safe_globals(new))


def _standard_library() -> list[Any]:
    paths = [pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.WindowsPath]
    return [
        *(argparse.Namespace, types.SimpleNamespace, bytes, frozenset, range, slice),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
        *paths,
        *((path, f"pathlib.{path.__name__}") for path in paths),  # Python 3.13 moved them
    ]


def _numpy() -> list[Any]:
    try:
        import numpy
    except ImportError:
        return []
    # What rebuilds an array and a scalar lives in numpy.core or numpy._core, by release.
    builders: list[Any] = [numpy.empty(0).__reduce__()[0], numpy.float64().__reduce__()[0]]
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    # Object and structured dtypes stay out: their state can make numpy follow forged pointers.
    dtypes = {type(numpy.dtype(code)) for code in numpy.typecodes["All"] if code not in "OV"}
    return [
        *(numpy.ndarray, numpy.dtype, *dtypes),
        *((builder, f"{module}.{builder.__name__}") for builder in builders for module in modules),
    ]


def _scalers() -> list[Any]:
    allowed: list[Any] = []
    for apex_name in _SCALERS:
        module, _, name = str(names.to_compat(apex_name)).rpartition(".")
        scaler = getattr(importlib.import_module(module), name)
        allowed += [scaler, (scaler, apex_name)]
    return allowed
