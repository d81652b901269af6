"""apex's autograd Functions for LayerNorm and RMSNorm.

Scripts call them, subclass them and wrap their ``forward``, so each is a real Function with
apex's arguments. They differ only in how they spell those.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex_compat.normalization._rows import Norm, Shape, as_size

__all__ = [
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "NormFunction",
]


class NormFunction(torch.autograd.Function):
    """Applies a `Norm`. With ``memory_efficient`` it saves its output in place of its input."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: Norm,
        dtype: torch.dtype,
        memory_efficient: bool,
    ) -> Tensor:
        output, mean, invvar = norm.forward(input, weight, bias, dtype)
        ctx.norm, ctx.memory_efficient = norm, memory_efficient
        if memory_efficient:
            ctx.save_for_backward(invvar, output, weight, bias)
        else:
            ctx.save_for_backward(mean, invvar, input, weight, bias)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backward = ctx.norm.backward_from_output if ctx.memory_efficient else ctx.norm.backward
        # Autograd drops the Nones beyond the number of arguments that a subclass takes.
        return *backward(grad, *ctx.saved_tensors), None, None, None


class _CallableWhenBuilt:
    """Until mid-2019 a Function was built first: ``Function(shape, eps)(input, ...)``."""

    def __new__(cls, normalized_shape: Shape, eps: float = 1e-6) -> Any:
        return functools.partial(_apply_built, cls, normalized_shape, eps)


def _apply_built(function: Any, normalized_shape: Shape, eps: float, *tensors: Tensor) -> Tensor:
    return function.apply(*tensors, normalized_shape, eps)


class FusedLayerNormAffineFunction(_CallableWhenBuilt, NormFunction):
    """LayerNorm with a weight and a bias, in the input's dtype."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        norm = Norm(as_size(normalized_shape), eps, centered=True)
        return NormFunction.forward(ctx, input, weight, bias, norm, input.dtype, memory_efficient)


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    """LayerNorm with a weight and a bias, in the weight's dtype."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        norm = Norm(as_size(normalized_shape), eps, centered=True)
        return NormFunction.forward(ctx, input, weight, bias, norm, weight.dtype, memory_efficient)


class FusedLayerNormFunction(_CallableWhenBuilt, NormFunction):
    """LayerNorm without parameters."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        norm = Norm(as_size(normalized_shape), eps, centered=True)
        return NormFunction.forward(ctx, input, None, None, norm, input.dtype, memory_efficient)


class FusedRMSNormAffineFunction(NormFunction):
    """RMSNorm with a weight, in the input's dtype."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        norm = Norm(as_size(normalized_shape), eps, centered=False)
        return NormFunction.forward(ctx, input, weight, None, norm, input.dtype, memory_efficient)


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    """RMSNorm with a weight, in the weight's dtype."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        norm = Norm(as_size(normalized_shape), eps, centered=False)
        return NormFunction.forward(ctx, input, weight, None, norm, weight.dtype, memory_efficient)


class FusedRMSNormFunction(NormFunction):
    """RMSNorm without parameters."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        norm = Norm(as_size(normalized_shape), eps, centered=False)
        return NormFunction.forward(ctx, input, None, None, norm, input.dtype, memory_efficient)
