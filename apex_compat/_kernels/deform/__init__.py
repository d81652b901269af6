"""Modulated deformable convolution (DCNv2)."""

from .convolution import backward, forward
from .definition import convolve
from .launch import FAMILY

__all__ = ["FAMILY", "backward", "convolve", "forward"]
