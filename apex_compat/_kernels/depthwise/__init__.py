"""Depthwise three-dimensional convolution."""

from .convolution import backward, forward
from .definition import convolve
from .launch import FAMILY

__all__ = ["FAMILY", "backward", "convolve", "forward"]
