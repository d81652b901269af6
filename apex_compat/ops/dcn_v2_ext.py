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

from . import _checks, _operators  # noqa: F401  (registers the operators)
from ._library import no_autocast
from ._pooling import Pooling, pool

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
_POOLING = """
    no_trans spatial_scale output_dim group_size pooled_size part_size sample_per_part trans_std
""".split()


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
        grad_output, input, offset, mask, weight, bias, *_options(weight, geometry), [True] * 5
    )


@torch.no_grad()
def dcn_v2_psroi_pooling_forward(
    input: Tensor, rois: Tensor, offset: Tensor, *pooling: float
) -> tuple[Tensor, Tensor]:
    """The pooled bins, and how many samples each one kept."""
    output, count = pool(input, rois, offset, _pooling(pooling))
    return output, count.repeat_interleave(output.size(1) // count.size(1), dim=1).to(output.dtype)


@torch.enable_grad()
def dcn_v2_psroi_pooling_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, count: Tensor, *pooling: float
) -> tuple[Tensor, ...]:
    """The gradients of the input and the offset. The samples are counted again."""
    sources = [tensor.detach().requires_grad_() for tensor in (input, offset)]
    output, _ = pool(sources[0], rois, sources[1], _pooling(pooling))
    _checks.floating_on_one_device(input, grad_output=grad_output)
    _checks.has_shape("grad_output", grad_output, output.shape, "the output's")
    return torch.autograd.grad(output, sources, grad_output, materialize_grads=True)


def _convolve(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *geometry: int
) -> Tensor:
    options = _options(weight, geometry)
    return torch.ops.apex_compat.deform_conv2d(input, offset, mask, weight, bias, *options)


def _options(weight: Tensor, geometry: Sequence[int]) -> tuple[Any, ...]:
    _has_each(_GEOMETRY, geometry)
    _checks.has_kernel_size(weight, geometry[:2])
    return geometry[2:4], geometry[4:6], geometry[6:8], geometry[8]


def _pooling(values: Sequence[Any]) -> Pooling:
    _has_each(_POOLING, values)
    return Pooling(**dict(zip(_POOLING, values, strict=True)))


def _has_each(names: Sequence[str], values: Sequence[Any]) -> None:
    if len(values) != len(names):
        raise TypeError(
            f"{len(values)} numbers follow the tensors, but {len(names)} must: {', '.join(names)}."
        )


# The original's wrapper calls this operator when it is traced or scripted.
if not hasattr(torch.ops.custom, "dcn_v2"):
    _LIBRARY = torch.library.Library("custom", "FRAGMENT")
    _LIBRARY.define(
        "dcn_v2(Tensor input, Tensor weight, Tensor bias, Tensor offset, Tensor mask, "
        f"int {', int '.join(_GEOMETRY)}) -> Tensor"
    )
    _LIBRARY.impl("dcn_v2", _convolve, "CompositeImplicitAutograd")
