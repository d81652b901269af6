"""Deformable convolution in its general form: with weight groups, and with or without a mask."""

import torch
from torch import Tensor

from . import _checks, _operators  # noqa: F401  (registers the operator)
from ._checks import Size, per_axis

__all__ = ["deform_conv2d"]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps are each displaced by ``offset``, with torchvision's arguments.

    The tensors may differ in dtype. The output has the input's dtype and memory format. The number
    of weight groups follows from the weight's shape, and that of deformable groups from the
    offset's.

    Args:
        input: [batch, channels, height, width].
        offset: [batch, 2 * deformable groups * taps, output height, output width], in pixels. Its
            channels are pairs: down, then right.
        weight: [output channels, channels / weight groups, kernel height, kernel width].
        mask: like ``offset``, with one channel for each pair.
    """
    window = (
        per_axis("stride", stride, 2),
        per_axis("padding", padding, 2),
        per_axis("dilation", dilation, 2),
    )
    _checks.no_tangents([input, offset, mask, weight, bias])
    _checks.has_axes("offset", offset, "batch", "channels", "height", "width")
    _checks.has_axes("weight", weight, "out_channels", "in_channels", "height", "width")
    per_group = 2 * weight.size(2) * weight.size(3)
    _checks.divides("2 * the kernel's taps", per_group, "offset's channels", offset.size(1))
    return torch.ops.apex_compat.deform_conv2d(
        input, offset, mask, weight, bias, *window, offset.size(1) // per_group
    )
