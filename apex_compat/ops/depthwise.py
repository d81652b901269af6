"""Depthwise three-dimensional convolution, as in the ``depthwise_conv3d`` package."""

import math

import torch
from torch import Tensor, nn

from . import _checks, _operators  # noqa: F401  (registers the operator)
from ._checks import Size, per_axis

__all__ = ["DepthwiseConv3d", "DepthwiseConv3dFunction", "depthwise_conv3d"]


def depthwise_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """``F.conv3d`` with one group for each input channel, whatever ``groups`` says.

    The tensors may differ in dtype. The output has the input's dtype and memory format.

    Args:
        input: [batch, channels, depth, height, width], or the same without the batch.
        weight: [a multiple of channels, 1, kernel depth, kernel height, kernel width].
        bias: None or an empty tensor for no bias.
        groups: has no effect, as in the original, where the default also meant depthwise.
    """
    return _convolve(
        input,
        weight,
        None if bias is None or bias.numel() == 0 else bias,
        list(per_axis("stride", stride, 3)),
        list(per_axis("padding", padding, 3)),
        list(per_axis("dilation", dilation, 3)),
    )


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    """The part that TorchScript can compile."""
    if not torch.jit.is_scripting():
        _checks.no_tangents([input, weight, bias])
    batch = input.unsqueeze(0) if input.dim() == 4 else input
    output = torch.ops.apex_compat.depthwise_conv3d(batch, weight, bias, stride, padding, dilation)
    return output.squeeze(0) if input.dim() == 4 else output


class DepthwiseConv3dFunction:
    """The original's autograd function, for code that calls its ``apply``."""

    apply = staticmethod(depthwise_conv3d)


class DepthwiseConv3d(nn.Module):
    """`depthwise_conv3d` with a weight and a bias. ``groups`` must equal ``in_channels``."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.with_bias = bias
        self.kernel_size = per_axis("kernel_size", kernel_size, 3)
        self.stride = per_axis("stride", stride, 3)
        self.padding = per_axis("padding", padding, 3)
        self.dilation = per_axis("dilation", dilation, 3)
        _checks.layer_is_valid(self, "groups", divided=["in_channels", "out_channels"])
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # The original counts all input channels in the fan-in, where nn.Conv3d counts one.
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        # Any other divisor of the output channels would pass for a different multiplier.
        if x.dim() >= 4 and not torch.jit.is_tracing() and x.size(-4) != self.in_channels:
            raise _checks.ArgumentError(
                f"x has {x.size(-4)} channels, but must have in_channels ({self.in_channels})."
            )
        stride, padding, dilation = list(self.stride), list(self.padding), list(self.dilation)
        return _convolve(x, self.weight, self.bias, stride, padding, dilation)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.with_bias}"
        )
