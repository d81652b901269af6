"""DCNv2's compiled ``_ext``, for copies of ``dcn_v2.py`` that have their own autograd functions.

Like the original, these functions record no graph and ignore autocast. The trailing arguments are:

- geometry: kernel, stride, padding and dilation as height and width each, then deformable_groups.
- pooling: no_trans, spatial_scale, output_dim, group_size, pooled_size, part_size,
  sample_per_part, trans_std.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _operators, _pooling  # noqa: F401  (registers the operators)
from ._library import no_autocast
from ._pooling import Pooling

__all__ = [
    "dcn_v2_backward",
    "dcn_v2_forward",
    "dcn_v2_psroi_pooling_backward",
    "dcn_v2_psroi_pooling_forward",
]

_GEOMETRY = [
    *(f"{name}_{axis}" for name in ("kernel", "stride", "pad", "dilation") for axis in "hw"),
    "deformable_group",
]


@torch.no_grad()
def dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *geometry: int
) -> Tensor:
    """The output of the convolution."""
    with no_autocast(input.device.type):
        return _convolve(input, weight, bias, offset, mask, *geometry)


@torch.no_grad()
def dcn_v2_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    grad_output: Tensor,
    *geometry: int,
) -> list[Tensor]:
    """The gradients of the input, offset, mask, weight and bias, in that order."""
    return torch.ops.apex_compat.deform_conv2d_backward(
        grad_output,
        input,
        offset,
        mask,
        weight,
        bias,
        *_options(input, weight, geometry),
        [True] * 5,
    )


def dcn_v2_psroi_pooling_forward(
    input: Tensor, rois: Tensor, offset: Tensor, *pooling: float
) -> tuple[Tensor, Tensor]:
    """The pooled bins, and how many samples each one kept."""
    return _pooling.forward(input, rois, offset, Pooling.from_extension(pooling))


def dcn_v2_psroi_pooling_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, count: Tensor, *pooling: float
) -> tuple[Tensor, ...]:
    """The gradients of the input and the offset. The samples are counted again."""
    return _pooling.backward(grad_output, input, rois, offset, Pooling.from_extension(pooling))


def _convolve(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *geometry: int
) -> Tensor:
    options = _options(input, weight, geometry)
    return torch.ops.apex_compat.deform_conv2d(input, offset, mask, weight, bias, *options)


def _options(input: Tensor, weight: Tensor, geometry: Sequence[int]) -> tuple[Any, ...]:
    _checks.named(_GEOMETRY, geometry)
    _checks.has_groups(input, weight, 1)
    _checks.has_kernel_size(weight, geometry[:2])
    return geometry[2:4], geometry[4:6], geometry[6:8], geometry[8]


# The original's wrapper calls this operator when it is traced or scripted.
if not hasattr(torch.ops.custom, "dcn_v2"):
    _LIBRARY = torch.library.Library("custom", "FRAGMENT")
    _LIBRARY.define(
        "dcn_v2(Tensor input, Tensor weight, Tensor bias, Tensor offset, Tensor mask, "
        f"int {', int '.join(_GEOMETRY)}) -> Tensor"
    )
    _LIBRARY.impl("dcn_v2", _convolve, "CompositeImplicitAutograd")
