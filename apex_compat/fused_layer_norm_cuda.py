"""apex's ``fused_layer_norm_cuda`` extension: the two halves of a norm, without autograd.

``mean`` and ``invvar`` have one value for each row, in at least fp32. With ``memory_efficient``,
a backward function takes the output in place of the input, and ``mean`` may be None.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex_compat.normalization._rows import Norm

__all__ = [
    "backward",
    "backward_affine",
    "forward",
    "forward_affine",
    "forward_affine_mixed_dtypes",
    "rms_backward",
    "rms_backward_affine",
    "rms_forward",
    "rms_forward_affine",
    "rms_forward_affine_mixed_dtypes",
]


def forward(input: Tensor, shape: Sequence[int], eps: float) -> list[Tensor]:
    """[output, mean, invvar] of LayerNorm without parameters."""
    return _forward(Norm(shape, eps, centered=True), input, None, None, input.dtype)


def forward_affine(
    input: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    """[output, mean, invvar] of LayerNorm, in the input's dtype."""
    return _forward(Norm(shape, eps, centered=True), input, weight, bias, input.dtype)


def forward_affine_mixed_dtypes(
    input: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    """[output, mean, invvar] of LayerNorm, in the weight's dtype."""
    return _forward(Norm(shape, eps, centered=True), input, weight, bias, weight.dtype)


def rms_forward(input: Tensor, shape: Sequence[int], eps: float) -> list[Tensor]:
    """[output, invvar] of RMSNorm without parameters."""
    return _forward(Norm(shape, eps, centered=False), input, None, None, input.dtype)


def rms_forward_affine(
    input: Tensor, shape: Sequence[int], weight: Tensor, eps: float
) -> list[Tensor]:
    """[output, invvar] of RMSNorm, in the input's dtype."""
    return _forward(Norm(shape, eps, centered=False), input, weight, None, input.dtype)


def rms_forward_affine_mixed_dtypes(
    input: Tensor, shape: Sequence[int], weight: Tensor, eps: float
) -> list[Tensor]:
    """[output, invvar] of RMSNorm, in the weight's dtype."""
    return _forward(Norm(shape, eps, centered=False), input, weight, None, weight.dtype)


def backward(
    grad: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input: Tensor,
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """The input's gradient, for `forward`."""
    norm = Norm(shape, eps, centered=True)
    return _backward(norm, grad, mean, invvar, input, None, None, memory_efficient)[0]


def backward_affine(
    grad: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor,
    bias: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """The gradients of [input, weight, bias], for either affine LayerNorm."""
    norm = Norm(shape, eps, centered=True)
    return _backward(norm, grad, mean, invvar, input, weight, bias, memory_efficient)


def rms_backward(
    grad: Tensor,
    invvar: Tensor,
    input: Tensor,
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """The input's gradient, for `rms_forward`."""
    norm = Norm(shape, eps, centered=False)
    return _backward(norm, grad, None, invvar, input, None, None, memory_efficient)[0]


def rms_backward_affine(
    grad: Tensor,
    invvar: Tensor,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """The gradients of [input, weight], for either affine RMSNorm."""
    norm = Norm(shape, eps, centered=False)
    return _backward(norm, grad, None, invvar, input, weight, None, memory_efficient)


@torch.no_grad()
def _forward(norm: Norm, *arguments: Any) -> list[Tensor]:
    return [result for result in norm.forward(*arguments) if result is not None]


@torch.no_grad()
def _backward(
    norm: Norm,
    grad: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    memory_efficient: bool,
) -> list[Tensor]:
    norm.check(saved, weight)
    if memory_efficient:
        dx, *rest = norm.backward_from_output(grad, invvar, saved, weight, bias)
    elif norm.centered and mean is None:
        raise ValueError("mean may be None only with memory_efficient=True. Pass forward's mean.")
    else:
        dx, *rest = norm.backward(grad, mean, invvar, saved, weight, bias)
    return [dx.to(saved.dtype), *(result for result in rest if result is not None)]
