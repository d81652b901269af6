"""Telling autograd about writes through raw pointers."""

from collections.abc import Sequence

import torch
from torch.autograd.graph import increment_version

from ..._torch_support import RELEASE

_TAKES_LISTS = RELEASE >= (2, 5)


def mark_written(tensors: Sequence[torch.Tensor]) -> None:
    """Bump the version counters, so that a backward pass notices a saved tensor has changed."""
    if _TAKES_LISTS:
        increment_version(tensors)
        return
    for tensor in tensors:
        if not tensor.is_inference():
            increment_version(tensor)
