"""Modulated deformable convolution and deformable pooling, as in DCNv2's ``dcn_v2.py``."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import _checks, _operators  # noqa: F401  (registers the operator)
from ._checks import Size, per_axis
from ._pooling import Pooling, pool

__all__ = [
    "DCN",
    "DCNPooling",
    "DCNv2",
    "DCNv2Pooling",
    "TwoHeadDCNPooling",
    "dcn_v2_conv",
    "dcn_v2_pooling",
]


def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    dilation: Size,
    deformable_groups: int,
) -> Tensor:
    """A convolution whose taps are each displaced by ``offset`` and weighted by ``mask``.

    The tensors may differ in dtype. The output has the input's dtype and memory format.

    Args:
        input: [batch, channels, height, width].
        offset: [batch, 2 * deformable_groups * taps, output height, output width], in pixels. Its
            channels are pairs: down, then right.
        mask: like ``offset``, with one channel for each pair.
        weight: [output channels, channels, kernel height, kernel width].
    """
    window = (
        per_axis("stride", stride, 2),
        per_axis("padding", padding, 2),
        per_axis("dilation", dilation, 2),
    )
    _checks.no_tangents([input, offset, mask, weight, bias])
    if not torch.jit.is_tracing():
        _checks.has_groups(input, weight, 1)
    return torch.ops.apex_compat.deform_conv2d(
        input, offset, mask, weight, bias, *window, deformable_groups
    )


class DCNv2(nn.Module):
    """`dcn_v2_conv` with a weight and a bias. The caller supplies the offset and the mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis("kernel_size", kernel_size, 2)
        self.stride = per_axis("stride", stride, 2)
        self.padding = per_axis("padding", padding, 2)
        self.dilation = per_axis("dilation", dilation, 2)
        self.deformable_groups = deformable_groups
        _checks.layer_is_valid(self, "deformable_groups", divided=["in_channels"])
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(input, offset, mask)

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        """`dcn_v2_conv` in a form that TorchScript can compile."""
        if not torch.jit.is_scripting():
            _checks.no_tangents([input, offset, mask, self.weight, self.bias])
        options = (self.stride, self.padding, self.dilation, self.deformable_groups)
        return torch.ops.apex_compat.deform_conv2d(
            input, offset, mask, self.weight, self.bias, *options
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"deformable_groups={self.deformable_groups}"
        )


class DCN(DCNv2):
    """A `DCNv2` that predicts its own offset and mask. They start at zero and one half."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups
        )
        window: Any = (self.kernel_size, self.stride, self.padding, self.dilation)
        taps = deformable_groups * math.prod(self.kernel_size)
        self.conv_offset_mask = nn.Conv2d(in_channels, 3 * taps, *window)
        self.init_offset()

    def init_offset(self) -> None:
        _zero(self.conv_offset_mask)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset_mask(input)
        taps = self.conv_offset_mask.out_channels // 3
        offset, mask = predicted.split([2 * taps, taps], dim=-3)
        return self._convolve(input, offset, mask.sigmoid())


def dcn_v2_pooling(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    no_trans: bool,
    group_size: int = 1,
    part_size: int | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.0,
) -> Tensor:
    """Average each RoI into [output_dim, pooled_size, pooled_size] bins that ``offset`` moves.

    Args:
        input: [batch, output_dim * group_size ** 2, height, width].
        rois: [rois, 5]: image index, x1, y1, x2, y2. ``spatial_scale`` turns them into pixels.
        offset: [rois, 2 * classes, part_size, part_size]. Its channels are pairs: right, then down,
            in units of ``trans_std`` times the RoI's size. It is not read if ``no_trans`` is set.
    """
    parts = pooled_size if part_size is None else part_size
    sampling = (group_size, parts, sample_per_part, trans_std)
    options = Pooling(spatial_scale, pooled_size, output_dim, no_trans, *sampling)
    return pool(input, rois, offset, options)[0]


class DCNv2Pooling(nn.Module):
    """`dcn_v2_pooling` with its options fixed. The caller supplies the offset."""

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
    ) -> None:
        super().__init__()
        self.spatial_scale = spatial_scale
        self.pooled_size = pooled_size
        self.output_dim = output_dim
        self.no_trans = no_trans
        self.group_size = group_size
        self.part_size = pooled_size if part_size is None else part_size
        self.sample_per_part = sample_per_part
        self.trans_std = trans_std

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None) -> Tensor:
        return self._pool(input, rois, offset, self.no_trans)

    def _pool(self, input: Tensor, rois: Tensor, offset: Tensor | None, no_trans: bool) -> Tensor:
        bins = (self.spatial_scale, self.pooled_size, self.output_dim, no_trans)
        sampling = (self.group_size, self.part_size, self.sample_per_part, self.trans_std)
        return dcn_v2_pooling(input, rois, offset, *bins, *sampling)


class DCNPooling(DCNv2Pooling):
    """Pools once, predicts an offset and a mask from the result, and pools again with them."""

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
        deform_fc_dim: int = 1024,
    ) -> None:
        sampling = (group_size, part_size, sample_per_part, trans_std)
        super().__init__(spatial_scale, pooled_size, output_dim, no_trans, *sampling)
        self.deform_fc_dim = deform_fc_dim
        if no_trans:
            return
        if self.part_size != pooled_size:
            raise _checks.ArgumentError(
                f"part_size is {part_size}, but must be None or pooled_size ({pooled_size}), "
                "since this layer predicts one offset for each bin."
            )
        self._add_heads()

    def _add_heads(self) -> None:
        self.offset_mask_fc = self._head(hidden_layers=2, maps=3)

    def _head(self, hidden_layers: int, maps: int) -> nn.Sequential:
        head, bins = nn.Sequential(), self.pooled_size**2
        for width in [bins * self.output_dim, self.deform_fc_dim][:hidden_layers]:
            head.append(nn.Linear(width, self.deform_fc_dim)).append(nn.ReLU(inplace=True))
        head.append(nn.Linear(self.deform_fc_dim, maps * bins))
        _zero(head[-1])
        return head

    def _predict(self, features: Tensor) -> Tensor:
        """The offset and then the mask, flattened."""
        offset, mask = self.offset_mask_fc(features).tensor_split([2 * self.pooled_size**2], dim=1)
        return torch.cat([offset, mask.sigmoid()], dim=1)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        pooled = self._pool(input, rois, None, no_trans=True)
        if self.no_trans:
            return pooled
        maps = self._predict(pooled.flatten(1)).unflatten(1, (3, *pooled.shape[2:]))
        return self._pool(input, rois, maps[:, :2], no_trans=False) * maps[:, 2:]

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        # Even a load that is not strict must not drop a trained head in silence.
        if f"{prefix}offset_fc.0.weight" in state_dict and hasattr(self, "offset_mask_fc"):
            raise _checks.ArgumentError(
                f"the state dict has {prefix}offset_fc, so it comes from the DCNPooling for "
                "PyTorch 0.4, which is a different network. Build the layer as "
                "apex_compat.ops.dcn_v2.TwoHeadDCNPooling."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)


class TwoHeadDCNPooling(DCNPooling):
    """The ``DCNPooling`` of DCNv2 for PyTorch 0.4, with the heads ``offset_fc`` and ``mask_fc``."""

    def _add_heads(self) -> None:
        self.offset_fc = self._head(hidden_layers=2, maps=2)
        self.mask_fc = self._head(hidden_layers=1, maps=1).append(nn.Sigmoid())

    def _predict(self, features: Tensor) -> Tensor:
        return torch.cat([self.offset_fc(features), self.mask_fc(features)], dim=1)


def _zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
