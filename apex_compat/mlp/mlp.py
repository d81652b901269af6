"""A multilayer perceptron whose activation follows every layer, the last included."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from apex_compat.fused_dense._linear import linear_backward

__all__ = ["MLP", "MlpFunction", "mlp_function"]

#: The functions take an activation as its index here.
_ACTIVATIONS = ("none", "relu", "sigmoid")
_RELU, _SIGMOID = 1, 2


def _outputs(bias: int, activation: int, input: Tensor, *params: Tensor) -> Iterator[Tensor]:
    """The output of each layer in turn."""
    if activation not in range(len(_ACTIVATIONS)):
        raise TypeError(
            f"activation must be 0 (none), 1 (relu) or 2 (sigmoid), got {activation!r}."
        )
    if not params or (bias and len(params) % 2):
        raise ValueError(
            "Pass the input, then the weights, then as many biases if bias is set. "
            f"Got {len(params)} tensors after the input, with bias={bias}."
        )
    layers = len(params) // 2 if bias else len(params)
    for index in range(layers):
        input = F.linear(input, params[index], params[layers + index] if bias else None)
        if activation == _RELU:
            input = input.relu_()
        elif activation == _SIGMOID:
            input = input.sigmoid_()
        yield input


def mlp_function(bias: int, activation: int, *args: Tensor) -> Tensor:
    """Run the layers on ``args = (input, *weights, *biases)``.

    ``bias`` is 0 or 1, and ``activation`` is 0 for none, 1 for ReLU or 2 for sigmoid.
    """
    for output in _outputs(bias, activation, *args):  # noqa: B007 - only the last one is kept
        pass
    return output


class MlpFunction(torch.autograd.Function):
    """`mlp_function` as an autograd Function, for the scripts that subclass it."""

    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        outputs = list(_outputs(bias, activation, *args))
        ctx.save_for_backward(args[0], *outputs, *args[1 : 1 + len(outputs)])
        ctx.bias, ctx.activation = bool(bias), activation
        return outputs[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        layers = len(saved) // 2
        values, weights = saved[: layers + 1], saved[layers + 1 :]
        grad_weights: list[Tensor | None] = [None] * layers
        grad_biases: list[Tensor | None] = [None] * layers
        for index in reversed(range(layers)):
            if ctx.activation == _RELU:
                grad = torch.ops.aten.threshold_backward(grad, values[index + 1], 0)
            elif ctx.activation == _SIGMOID:
                grad = torch.ops.aten.sigmoid_backward(grad, values[index + 1])
            needed = (index > 0 or ctx.needs_input_grad[2], True, ctx.bias)
            grad, grad_weights[index], grad_biases[index] = linear_backward(
                grad, values[index], weights[index], needed
            )
        return None, None, grad, *grad_weights, *(grad_biases if ctx.bias else ())


class MLP(nn.Module):
    """Linear layers from each of ``mlp_sizes`` to the next.

    ``activation`` is "none", "relu" or "sigmoid". The parameters are named ``weight_0``,
    ``bias_0``, ``weight_1`` and so on.
    """

    def __init__(
        self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu"
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise TypeError(f"activation must be one of {_ACTIVATIONS}, got {activation!r}.")
        if len(mlp_sizes) < 2:
            raise ValueError(f"mlp_sizes needs an input and an output size, got {mlp_sizes!r}.")
        self.mlp_sizes = list(mlp_sizes)
        self.num_layers = len(mlp_sizes) - 1
        self.bias = 1 if bias else 0
        self.activation = _ACTIVATIONS.index(activation)
        for index, (inputs, outputs) in enumerate(itertools.pairwise(mlp_sizes)):
            setattr(self, f"weight_{index}", nn.Parameter(torch.empty(outputs, inputs)))
            if bias:
                setattr(self, f"bias_{index}", nn.Parameter(torch.empty(outputs)))
        self.reset_parameters()

    # Looked up each time: stored lists would go stale when a parameter is replaced or replicated.
    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{index}") for index in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{index}") for index in range(self.num_layers) if self.bias]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.normal_(weight, std=math.sqrt(2 / sum(weight.shape)))
        for bias in self.biases:
            nn.init.normal_(bias, std=math.sqrt(1 / len(bias)))

    def forward(self, input: Tensor) -> Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        activation = _ACTIVATIONS[self.activation]
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={activation!r}"
