"""The compiled ``deform_conv_cuda`` of mmdetection 1, EDVR and DBNet.

It is `deform_conv_ext` under older names.
"""

from . import _lacking
from . import deform_conv_ext as _ext

__all__ = [
    "deform_conv_backward_input_cuda",
    "deform_conv_backward_parameters_cuda",
    "deform_conv_forward_cuda",
    "modulated_deform_conv_cuda_backward",
    "modulated_deform_conv_cuda_forward",
]
__getattr__ = _lacking.refusal(__name__, "deform_conv_cuda")

deform_conv_forward_cuda = _ext.deform_conv_forward
deform_conv_backward_input_cuda = _ext.deform_conv_backward_input
deform_conv_backward_parameters_cuda = _ext.deform_conv_backward_parameters
modulated_deform_conv_cuda_forward = _ext.modulated_deform_conv_forward
modulated_deform_conv_cuda_backward = _ext.modulated_deform_conv_backward
