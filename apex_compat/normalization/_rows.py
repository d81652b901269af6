"""Forward and backward of LayerNorm and RMSNorm over trailing dimensions, without autograd.

    LayerNorm:  x_hat = (x - mean) * invvar,  invvar = 1 / sqrt(var + eps)
    RMSNorm:    x_hat = x * invvar,           invvar = 1 / sqrt(mean(x * x) + eps)
    y = weight * x_hat + bias

The statistics have one value for each row, in at least fp32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["Norm", "Shape", "as_size", "cast", "common_dtype"]

Shape = int | Sequence[int]
Gradients = tuple[Tensor, Tensor | None, Tensor | None]


def as_size(shape: Shape) -> torch.Size:
    return torch.Size(shape if isinstance(shape, Sequence) else (shape,))


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def common_dtype(input: Tensor, weight: Tensor | None) -> torch.dtype:
    """A dtype that torch's kernels take for both, and that rounds neither."""
    return input.dtype if weight is None else torch.promote_types(input.dtype, weight.dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class Norm:
    """One normalization: LayerNorm if ``centered``, else RMSNorm."""

    shape: Sequence[int]
    eps: float
    centered: bool

    def check(self, input: Tensor, weight: Tensor | None) -> None:
        shape = tuple(self.shape)
        if not shape or input.shape[-len(shape) :] != shape:
            raise RuntimeError(
                f"normalized_shape={list(shape)} must be the end of the input's shape, "
                f"which is {list(input.shape)}."
            )
        if weight is not None and weight.shape != shape:
            raise RuntimeError(
                f"The weight must have normalized_shape={list(shape)}, got {list(weight.shape)}."
            )

    def forward(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """y in ``dtype``, the mean (None for RMSNorm) and invvar."""
        self.check(input, weight)
        if self.centered:
            operands = self._kernel_operands(input, weight, bias, dtype)
            y, mean, invvar = torch.native_layer_norm(
                operands[0], self.shape, *operands[1:], self.eps
            )
            return y.to(dtype), mean.view(-1), invvar.view(-1)
        rows = self._rows(input, _wide(common_dtype(input, weight)))
        invvar = (rows.square().mean(1) + self.eps).rsqrt()
        y = input * invvar.view(self._statistics_shape(input))
        return (y if weight is None else y.mul_(weight)).to(dtype), None, invvar

    def backward(
        self,
        grad: Tensor,
        mean: Tensor | None,
        invvar: Tensor,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Gradients:
        """The gradients of input, weight and bias, each in the dtype of its tensor."""
        if mean is None:
            x_hat = self._rows(input, invvar.dtype) * invvar[:, None]
            grads = self._backward_from_normalized(grad, x_hat, invvar, weight, bias)
        else:
            x, w, b = self._kernel_operands(input, weight, bias, grad.dtype)
            shape = self._statistics_shape(input)
            grads = torch.ops.aten.native_layer_norm_backward(
                grad.to(x.dtype), x, self.shape, mean.view(shape), invvar.view(shape), w, b,
                [True, w is not None, b is not None],
            )  # fmt: skip
        return _like(grads, input, weight, bias)

    def backward_from_output(
        self,
        grad: Tensor,
        invvar: Tensor,
        output: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Gradients:
        """As `backward`, for a forward that kept y in place of x. x's gradient is left wide."""
        x_hat = self._rows(output, invvar.dtype)
        if bias is not None:
            x_hat = x_hat - bias.flatten()
        if weight is not None:
            # A weight of zero has erased x_hat. The floor at least keeps the result finite.
            divisor = weight.flatten().to(invvar.dtype)
            x_hat = x_hat / divisor.abs().clamp(min=self.eps).copysign(divisor)
        grads = self._backward_from_normalized(grad, x_hat, invvar, weight, bias)
        return _like(grads, grads[0], weight, bias)

    def _backward_from_normalized(
        self,
        grad: Tensor,
        x_hat: Tensor,
        invvar: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Gradients:
        dy = self._rows(grad, invvar.dtype)
        h = dy if weight is None else dy * weight.flatten()
        dx = torch.addcmul(h, x_hat, (h * x_hat).mean(1, keepdim=True), value=-1)
        if self.centered:
            dx -= h.mean(1, keepdim=True)
        return (
            dx.mul_(invvar[:, None]).view(grad.shape),
            None if weight is None else (dy * x_hat).sum(0).view(weight.shape),
            None if bias is None else dy.sum(0).view(bias.shape),
        )

    def _rows(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.reshape(-1, math.prod(self.shape)).to(dtype)

    def _statistics_shape(self, input: Tensor) -> tuple[int, ...]:
        return (*input.shape[: -len(self.shape)], *(1 for _ in self.shape))

    @staticmethod
    def _kernel_operands(
        input: Tensor, weight: Tensor | None, bias: Tensor | None, result: torch.dtype
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        dtype = torch.promote_types(common_dtype(input, weight), result)
        # Only the CUDA kernel gives fp32 statistics for 16-bit operands.
        dtype = dtype if input.is_cuda else _wide(dtype)
        return input.to(dtype), cast(weight, dtype), cast(bias, dtype)


def _like(grads: Gradients, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Gradients:
    return (
        grads[0].to(input.dtype),
        None if weight is None else cast(grads[1], weight.dtype),
        None if bias is None else cast(grads[2], bias.dtype),
    )
