"""Depthwise three-dimensional convolution."""

from .convolution import backward, forward
from .definition import convolve

__all__ = ["backward", "convolve", "forward"]
