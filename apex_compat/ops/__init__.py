"""Deformable and depthwise convolution, and the stand-ins for extensions that no longer build."""

from .dcn_v2 import DCN, DCNPooling, DCNv2, DCNv2Pooling, dcn_v2_conv, dcn_v2_pooling
from .deform import deform_conv2d
from .depthwise import DepthwiseConv3d, depthwise_conv3d

__all__ = [
    "DCN",
    "DCNPooling",
    "DCNv2",
    "DCNv2Pooling",
    "DepthwiseConv3d",
    "dcn_v2_conv",
    "dcn_v2_pooling",
    "deform_conv2d",
    "depthwise_conv3d",
]
