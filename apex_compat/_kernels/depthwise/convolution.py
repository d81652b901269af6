"""Depthwise Conv3d and its gradients."""

from collections.abc import Sequence

from torch import Tensor

from ..windows import Window
from . import definition


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    return definition.convolve(input, weight, bias, window)


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    d_input = definition.input_gradient(grad, input, weight, window)
    return [d_input, *definition.filter_gradients(grad, input, window)]
