"""Deformable convolution, with or without a mask (DCNv2 and DCNv1), and with weight groups."""

from .convolution import backward, forward
from .definition import convolve
from .launch import FAMILY

__all__ = ["FAMILY", "backward", "convolve", "forward"]
