"""Depthwise Conv3d in plain torch.

Each function computes in ``dtype``. That is the input's wide dtype unless a caller wants torch's
own 16-bit kernel.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv3d_input, conv3d_weight

from ..windows import Window, stored_as, wide


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The output, in the input's dtype and memory format."""
    dtype = dtype or wide(input.dtype)
    bias = None if bias is None else bias.to(dtype)
    output = F.conv3d(input.to(dtype), weight.to(dtype), bias, *window[1:], input.size(1))
    return stored_as(input, output)


def input_gradient(
    grad: Tensor, input: Tensor, weight: Tensor, window: Window, dtype: torch.dtype | None = None
) -> Tensor:
    """The gradient of the input, in its dtype and memory format."""
    dtype = dtype or wide(input.dtype)
    gradient = conv3d_input(
        input.shape, weight.to(dtype), grad.to(dtype), *window[1:], input.size(1)
    )
    return stored_as(input, gradient)


def filter_gradients(
    grad: Tensor, input: Tensor, window: Window, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and the bias, in the input's wide dtype."""
    total = wide(input.dtype)
    grad, shape = grad.to(dtype or total), (grad.size(1), 1, *window.kernel)
    d_weight = conv3d_weight(input.to(grad.dtype), shape, grad, *window[1:], input.size(1))
    return d_weight.to(total), grad.sum((0, 2, 3, 4), dtype=total)
