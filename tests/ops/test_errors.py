import re

import pytest
import torch

from apex_compat import _kernels, ops

from .reference import Deform, Depthwise

Z = torch.zeros


def deform(**changes):
    names = ["input", "offset", "mask", "weight", "bias"]
    options = {"stride": 1, "padding": 1, "dilation": 1, "deformable_groups": 2}
    return ops.dcn_v2_conv(**dict(zip(names, Deform().tensors(), strict=True)) | options | changes)


def depthwise(**changes):
    tensors = dict(zip(["input", "weight", "bias"], Depthwise().tensors(), strict=True))
    return ops.depthwise_conv3d(**tensors | changes)


def pooling(**changes):
    tensors = {"input": Z(2, 4, 5, 5), "rois": Z(3, 5), "offset": Z(3, 2, 2, 2)}
    options = {"spatial_scale": 1, "pooled_size": 2, "output_dim": 4, "no_trans": False}
    return ops.dcn_v2_pooling(**tensors | options | changes)


@pytest.mark.parametrize(
    ("function", "name", "value", "says"),
    [
        (deform, "input", Z(4, 5, 6), "must have 4 dimensions"),
        (deform, "input", Z(2, 4, 0, 6), "height must be at least 1"),
        (deform, "input", Z(2, 4, 5, 6, dtype=torch.long), "must be float16"),
        (deform, "offset", Z(2, 18, 5, 6), "must have shape [2, 36, 5, 6]"),
        (deform, "offset", Z(2, 36, 5, 5), "must have shape [2, 36, 5, 6]"),
        (deform, "offset", Z(2, 36, 5, 6, device="meta"), "must be on cpu"),
        (deform, "mask", Z(1, 18, 5, 6), "must have shape [2, 18, 5, 6]"),
        (deform, "weight", Z(3, 2, 3, 3), "must have shape [3, 4, 3, 3]"),
        (deform, "bias", Z(4), "must have shape [3]"),
        (deform, "stride", 0, "at least 1"),
        (deform, "stride", 1.5, "Give one integer, or 2"),
        (deform, "padding", -1, "at least 0"),
        (deform, "padding", 2**31, "below 536870912"),
        (deform, "dilation", (1, 1, 1), "Give one integer, or 2"),
        (deform, "deformable_groups", 3, "channels (4) must be a multiple"),
        (deform, "deformable_groups", 0, "must be a multiple"),
        (depthwise, "input", Z(3, 4, 5), "must have 5 dimensions"),
        (depthwise, "input", Z(2, 3, 2, 4, 5), "at least the dilated kernel's [3, 3, 3]"),
        (depthwise, "weight", Z(6, 3, 3, 3, 3), "must have shape [6, 1, 3, 3, 3]"),
        (depthwise, "weight", Z(4, 1, 3, 3, 3), "multiple of input's channels (3)"),
        (depthwise, "weight", Z(6, 1, 3, 3, 3, device="meta"), "must be on cpu"),
        (depthwise, "bias", Z(3), "must have shape [6]"),
        (depthwise, "stride", (1, 1), "Give one integer, or 3"),
        (pooling, "input", Z(2, 3, 5, 5), "must have shape [2, 4, 5, 5]"),
        (pooling, "rois", Z(3, 4), "must have shape [3, 5]"),
        (pooling, "rois", torch.full((3, 5), 2.0), "from 0 to 1"),
        (pooling, "rois", torch.full((3, 5), torch.nan), "from 0 to 1"),
        (pooling, "offset", Z(2, 2, 2, 2), "must have shape [3, 2, 2, 2]"),
        (pooling, "offset", Z(3, 6, 2, 2), "output_dim (4) must be a multiple"),
        (pooling, "offset", None, "unless no_trans is set"),
        (pooling, "sample_per_part", 0, "at least 1"),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_a_wrong_argument_is_named_before_any_launch(function, name, value, says):
    _kernels.reset_usage()
    with pytest.raises(ValueError, match=re.escape(says)) as raised:
        function(**{name: value})
    assert name in str(raised.value)
    assert _kernels.usage() == []


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda: ops.DCN(4, 4, 3, 1, 1, deformable_groups=3), "in_channels (4) must be a multiple"),
        (lambda: ops.DCNv2(4, 4, 0, 1, 1), "kernel_size is (0, 0)"),
        (lambda: ops.DCNPooling(1, 3, 4, False, part_size=2), "part_size is 2"),
        (lambda: ops.DepthwiseConv3d(4, 6, 3, groups=4), "out_channels (6) must be a multiple"),
        (lambda: ops.DepthwiseConv3d(4, 4, 1)(Z(1, 4, 2, 2, 2)), "needs groups=in_channels"),
        (lambda: ops.DepthwiseConv3d(4, 4, 1, groups=4)(Z(1, 2, 2, 2, 2)), "x has 2 channels"),
    ],
)
def test_a_wrong_layer_raises_what_old_handlers_catch(build, says):
    with pytest.raises(AssertionError, match=re.escape(says)) as raised:
        build()
    assert isinstance(raised.value, RuntimeError)
