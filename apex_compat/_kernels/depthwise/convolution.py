"""Depthwise Conv3d and its gradients."""

from collections.abc import Sequence

from torch import Tensor

from ..windows import Window
from .launch import CONVOLVE, FILTER_GRADIENTS, INPUT_GRADIENT
from .race import run_faster


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """The output, in the input's dtype and memory format."""
    return run_faster(CONVOLVE, input, weight, bias, window)


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of each tensor from ``input`` on, in any dtype and format, if it is wanted."""
    grad = grad.to(input.dtype)
    # These come first, so that their scratch memory is free before the largest result is made.
    d_weight, d_bias = (
        run_faster(FILTER_GRADIENTS, grad, input, window) if any(wanted[1:]) else (None, None)
    )
    d_input = run_faster(INPUT_GRADIENT, grad, input, weight, window) if wanted[0] else None
    return [d_input, d_weight, d_bias]
