"""The ``dcn_v2_func`` of DCNv2 for PyTorch 0.4, whose functions are built and then called."""

from dataclasses import dataclass

from torch import Tensor

from ._checks import Size
from .dcn_v2 import DCNv2Pooling, dcn_v2_conv

__all__ = ["DCNv2Function", "DCNv2PoolingFunction"]


@dataclass(eq=False)
class DCNv2Function:
    """`dcn_v2_conv` with its options fixed."""

    stride: Size
    padding: Size
    dilation: Size = 1
    deformable_groups: int = 1

    def __call__(
        self, input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.deformable_groups)
        return dcn_v2_conv(input, offset, mask, weight, bias, *options)


#: Built with the same options as the layer, and called with the same tensors.
DCNv2PoolingFunction = DCNv2Pooling
