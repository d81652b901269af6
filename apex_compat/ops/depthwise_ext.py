"""The compiled ``DWCONV_CUDA``, for wrappers that have their own autograd function.

Like the original, these functions record no graph and ignore autocast. They also run on the CPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _checks
from ._checks import Size, per_axis
from ._library import no_autocast, spread
from .depthwise import depthwise_conv3d

__all__ = ["conv_depthwise3d_backward_cuda", "conv_depthwise3d_cuda"]


@torch.no_grad()
def conv_depthwise3d_cuda(
    input: Tensor,
    weight: Tensor,
    kernel_size: Size,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    dilation: Size,
) -> Tensor:
    """The output of the convolution."""
    _checks.has_kernel_size(weight, per_axis("kernel_size", kernel_size, 3))
    with no_autocast(input.device.type):
        return depthwise_conv3d(input, weight, bias, stride, padding, dilation)


@torch.no_grad()
def conv_depthwise3d_backward_cuda(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    kernel_size: Size,
    stride: Size,
    padding: Size,
    dilation: Size,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, weight and bias, with None where ``output_mask`` is false."""
    _checks.has_kernel_size(weight, per_axis("kernel_size", kernel_size, 3))
    unbatched, wanted = input.dim() == 4, [bool(flag) for flag in output_mask]
    found = torch.ops.apex_compat.depthwise_conv3d_backward(
        grad_output[None] if unbatched else grad_output,
        input[None] if unbatched else input,
        weight,
        weight.new_empty(len(weight)),  # only the dtype of the bias matters
        per_axis("stride", stride, 3),
        per_axis("padding", padding, 3),
        per_axis("dilation", dilation, 3),
        wanted,
    )
    if unbatched and wanted[0]:
        found[0] = found[0].squeeze(0)
    return tuple(spread(found, wanted))
