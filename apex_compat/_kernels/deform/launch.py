"""Runs the sampling steps."""

from collections.abc import Callable
from typing import Any

import torch

from ..windows import wide
from . import definition


def column_dtype(image: torch.Tensor) -> torch.dtype:
    return image.dtype if image.is_cuda else wide(image.dtype)


def _plain(function: Callable[..., None]) -> Callable[..., Any]:
    return lambda device, *args: function(*args)


SAMPLE = _plain(definition.sample)
DIFFERENTIATE = _plain(definition.differentiate)
SCATTER = _plain(definition.scatter)
