"""Every private torch name that this package uses.

A name that a torch release lacks is None here, and `available` then turns off the one feature
that needs it, with a warning.
"""

import functools
import operator
import warnings
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["BatchNorm", "available", "current_raw_stream", "graph_task_id", "queue_callback"]


def _find(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


#: The id of the backward pass that this thread is running, or -1.
graph_task_id = _find("_C._current_graph_task_id")
#: Runs a function when the current backward pass ends.
queue_callback = _find("autograd.Variable._execution_engine.queue_callback")
#: The CUstream of a device index, without building a Stream object. CUDA builds only.
current_raw_stream = _find("_C._cuda_getCurrentRawStream")


def available(feature: str, *needed: object) -> bool:
    """Whether torch has all that ``feature`` needs. Warns once if it does not."""
    if all(name is not None for name in needed):
        return True
    _warn_missing(feature)
    return False


@functools.cache
def _warn_missing(feature: str) -> None:
    warnings.warn(
        f"apex_compat: {feature} is off, because torch {torch.__version__} lacks an internal name "
        "that it needs. Upgrade apex_compat, or use a torch release that it supports.",
        stacklevel=3,
    )
