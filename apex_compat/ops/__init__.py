"""Deformable (DCNv2) and depthwise convolution, for every floating dtype, on the CPU and CUDA."""

from .dcn_v2 import DCN, DCNPooling, DCNv2, DCNv2Pooling, dcn_v2_conv, dcn_v2_pooling
from .depthwise import DepthwiseConv3d, depthwise_conv3d

__all__ = [
    "DCN",
    "DCNPooling",
    "DCNv2",
    "DCNv2Pooling",
    "DepthwiseConv3d",
    "dcn_v2_conv",
    "dcn_v2_pooling",
    "depthwise_conv3d",
]
