"""The compiled ``_C`` of maskrcnn-benchmark and its forks.

Like the original, these functions record no graph and ignore autocast. torchvision is imported when
NMS, RoIAlign or RoIPool is first called.
"""

from . import _lacking
from ._focal_loss import sigmoid_focalloss_backward, sigmoid_focalloss_forward
from ._regions import (
    nms,
    roi_align_backward,
    roi_align_forward,
    roi_pool_backward,
    roi_pool_forward,
)
from .deform_conv_ext import (
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from .deform_pool_cuda import deform_psroi_pooling_cuda_backward as deform_psroi_pooling_backward
from .deform_pool_cuda import deform_psroi_pooling_cuda_forward as deform_psroi_pooling_forward

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "deform_psroi_pooling_backward",
    "deform_psroi_pooling_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "nms",
    "roi_align_backward",
    "roi_align_forward",
    "roi_pool_backward",
    "roi_pool_forward",
    "sigmoid_focalloss_backward",
    "sigmoid_focalloss_forward",
]
__getattr__ = _lacking.refusal(__name__, "_C of maskrcnn-benchmark")
