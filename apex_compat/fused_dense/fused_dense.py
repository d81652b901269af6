"""Linear layers on ``F.linear``, which already adds the bias inside the matrix product."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from apex_compat.fused_dense._linear import linear_backward

__all__ = [
    "DenseNoBiasFunc",
    "FusedDense",
    "FusedDenseFunc",
    "FusedDenseGeluDense",
    "FusedDenseGeluDenseFunc",
    "dense_no_bias_function",
    "fused_dense_function",
    "fused_dense_gelu_dense_function",
]


def fused_dense_function(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``input @ weight.T + bias``."""
    return F.linear(input, weight, bias)


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    """``input @ weight.T``."""
    return F.linear(input, weight)


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> Tensor:
    """Two linear layers around the tanh approximation of GELU, which is the one cuBLASLt has."""
    return F.linear(F.gelu(F.linear(input, weight1, bias1), approximate="tanh"), weight2, bias2)


class FusedDense(nn.Module):
    """A linear layer, initialised as ``nn.Linear`` is."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.weight = _initial(in_features, out_features, in_features)
        self.bias: Tensor | None
        self.register_parameter("bias", _initial(in_features, out_features) if bias else None)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class FusedDenseGeluDense(nn.Module):
    """`fused_dense_gelu_dense_function` with parameters, initialised as ``nn.Linear``'s are."""

    def __init__(
        self, in_features: int, intermediate_features: int, out_features: int, bias: bool = True
    ) -> None:
        super().__init__()
        if not bias:
            raise AssertionError(
                "FusedDenseGeluDense does not support bias=False. Use two nn.Linear layers."
            )
        self.in_features = in_features
        self.intermediate_features = intermediate_features
        self.out_features = out_features
        self.weight1 = _initial(in_features, intermediate_features, in_features)
        self.bias1 = _initial(in_features, intermediate_features)
        self.weight2 = _initial(intermediate_features, out_features, intermediate_features)
        self.bias2 = _initial(intermediate_features, out_features)

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_gelu_dense_function(
            input, self.weight1, self.bias1, self.weight2, self.bias2
        )


def _initial(fan_in: int, *shape: int) -> nn.Parameter:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class FusedDenseFunc(torch.autograd.Function):
    """`fused_dense_function` as an autograd Function."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return F.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        return linear_backward(grad, input, weight, ctx.needs_input_grad)


class DenseNoBiasFunc(torch.autograd.Function):
    """`dense_no_bias_function` as an autograd Function."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return F.linear(input, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        return linear_backward(grad, input, weight, (*ctx.needs_input_grad, False))[:2]


class FusedDenseGeluDenseFunc(torch.autograd.Function):
    """`fused_dense_gelu_dense_function` as an autograd Function."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
    ) -> Tensor:
        hidden = F.linear(input, weight1, bias1)
        activated = F.gelu(hidden, approximate="tanh")
        ctx.save_for_backward(input, weight1, weight2, hidden, activated)
        return F.linear(activated, weight2, bias2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight1, weight2, hidden, activated = ctx.saved_tensors
        needed = ctx.needs_input_grad
        grad_activated, *second = linear_backward(grad, activated, weight2, (True, *needed[3:]))
        grad_hidden = torch.ops.aten.gelu_backward(grad_activated, hidden, approximate="tanh")
        return *linear_backward(grad_hidden, input, weight1, needed), *second
