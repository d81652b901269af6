"""Modulated deformable convolution (DCNv2)."""

from .convolution import backward, forward
from .definition import convolve

__all__ = ["backward", "convolve", "forward"]
