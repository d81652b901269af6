"""The two convolutions as operators: their schemas, and what each demands of its arguments."""

from collections.abc import Sequence

from torch import Tensor

from apex_compat._kernels import deform, depthwise
from apex_compat._kernels.windows import Window

from . import _checks
from ._library import Convolution


def _check_deform(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Window:
    _checks.floating_on_one_device(input, offset=offset, mask=mask, weight=weight, bias=bias)
    _checks.has_axes("input", input, "batch", "channels", "height", "width")
    _checks.has_axes("weight", weight, "out_channels", "in_channels", "height", "width")
    batch, channels, *size = input.shape
    outputs, per_group, rows, columns = weight.shape
    _checks.divides("weight's in_channels", per_group, "input's channels", channels)
    _checks.divides("the weight groups", channels // per_group, "weight's out_channels", outputs)
    _checks.has_shape("bias", bias, [outputs], "one value per output channel")
    _checks.divides("deformable_groups", groups, "input's channels", channels)
    window = _checks.window_for(input, weight, stride, padding, dilation)
    taps, size_out = groups * rows * columns, window.output_size(size)
    meaning = "deformable_groups * kernel height * kernel width channels, at the output's size"
    _checks.has_shape("offset", offset, (batch, 2 * taps, *size_out), f"2 * {meaning}")
    _checks.has_shape("mask", mask, (batch, taps, *size_out), meaning)
    return window


def _check_depthwise(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Window:
    _checks.floating_on_one_device(input, weight=weight, bias=bias)
    _checks.has_axes("input", input, "batch", "channels", "depth", "height", "width")
    _checks.has_axes("weight", weight, "out_channels", "group size", "depth", "height", "width")
    outputs, _, *kernel = weight.shape
    _checks.has_shape(
        "weight",
        weight,
        (outputs, 1, *kernel),
        "each filter reads one channel, so a layer needs groups=in_channels",
    )
    _checks.divides("input's channels", input.size(1), "weight's output channels", outputs)
    _checks.has_shape("bias", bias, [outputs], "one value per output channel")
    return _checks.window_for(input, weight, stride, padding, dilation)


DEFORM = Convolution(
    "deform_conv2d",
    ["Tensor input", "Tensor offset", "Tensor? mask", "Tensor weight", "Tensor? bias"],
    "int[2] stride, int[2] padding, int[2] dilation, int deformable_groups",
    _check_deform,
    deform,
)
DEFORM.register()

Convolution(
    "depthwise_conv3d",
    ["Tensor input", "Tensor weight", "Tensor? bias"],
    "int[3] stride, int[3] padding, int[3] dilation",
    _check_depthwise,
    depthwise,
).register()
