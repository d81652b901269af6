"""The compiled ``deform_pool_cuda`` of mmdetection 1 and DBNet: DCNv2's pooling, in place.

The caller allocates every result, in any floating dtype. The numbers that follow the tensors are
no_trans, spatial_scale, output_dim, group_size, pooled_size, part_size, sample_per_part and
trans_std.
"""

import torch
from torch import Tensor

from . import _checks, _lacking, _pooling
from ._pooling import Pooling

__all__ = ["deform_psroi_pooling_cuda_backward", "deform_psroi_pooling_cuda_forward"]
__getattr__ = _lacking.refusal(__name__, "deform_pool_cuda")


@torch.no_grad()
def deform_psroi_pooling_cuda_forward(
    input: Tensor, rois: Tensor, offset: Tensor, output: Tensor, count: Tensor, *numbers: float
) -> None:
    """Overwrite ``output`` with the pooled bins, and ``count`` with the samples that each kept."""
    options = Pooling.from_extension(numbers)
    _pooling.check(input, rois, None if options.no_trans else offset, options)
    shape = (len(rois), options.output_dim, options.pooled_size, options.pooled_size)
    _checks.floating_on_one_device(input, output=output, count=count)
    for name, result in (("output", output), ("count", count)):
        _checks.can_hold(name, result, shape, "[rois, output_dim, pooled_size, pooled_size]")
    pooled, kept = _pooling.forward(input, rois, offset, options)
    output.copy_(pooled)
    count.copy_(kept)


@torch.no_grad()
def deform_psroi_pooling_cuda_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    count: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    *numbers: float,
) -> None:
    """Fill ``grad_input``, and ``grad_offset`` unless no_trans. The samples are counted again."""
    options = Pooling.from_extension(numbers)
    _checks.floating_on_one_device(input, grad_input=grad_input)
    _checks.can_hold("grad_input", grad_input, input.shape, "the input's")
    if not options.no_trans:
        _checks.floating_on_one_device(input, grad_offset=grad_offset)
        _checks.can_hold("grad_offset", grad_offset, offset.shape, "the offset's")
    of_input, of_offset = _pooling.backward(grad_output, input, rois, offset, options)
    grad_input.copy_(of_input)
    if not options.no_trans:
        grad_offset.copy_(of_offset)
