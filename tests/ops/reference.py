"""Convolutions to test, each with an independent reference in fp64."""

import contextlib
import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from apex_compat import ops

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-12}
DTYPES = list(TOLERANCE)


def _channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor


def _with_gaps(tensor):
    return torch.stack([tensor, torch.full_like(tensor, math.nan)], -1)[..., 0]


def _misaligned(tensor):
    dense = _channels_last(tensor)
    memory = tensor.new_empty(tensor.numel() + 1)[1:]
    return memory.as_strided(dense.shape, dense.stride()).copy_(tensor)


LAYOUTS = [torch.clone, _channels_last, _with_gaps, _misaligned]


@dataclass
class Convolution:
    size: tuple = (5, 6)
    kernel: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1)
    dilation: tuple = (1, 1)
    batch: int = 2
    bias: bool = True

    @property
    def window(self):
        return self.stride, self.padding, self.dilation

    @property
    def output_size(self):
        axes = zip(self.size, self.kernel, *self.window, strict=True)
        return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]

    def filters(self, outputs, inputs):
        weight = torch.randn(outputs, inputs, *self.kernel)
        return [weight / math.sqrt(weight[0].numel()), *([torch.randn(outputs)] * self.bias)]


@dataclass
class Deform(Convolution):
    groups: int = 2
    per_group: int = 2
    outputs: int = 3
    reach: float = 2.0

    def tensors(self):
        channels, taps = self.groups * self.per_group, self.groups * math.prod(self.kernel)
        return [
            torch.randn(self.batch, channels, *self.size),
            torch.randn(self.batch, 2 * taps, *self.output_size) * self.reach,
            torch.rand(self.batch, taps, *self.output_size),
            *self.filters(self.outputs, channels),
        ]

    def ours(self, input, offset, mask, weight, bias=None):
        return ops.dcn_v2_conv(input, offset, mask, weight, bias, *self.window, self.groups)

    def reference(self, input, offset, mask, weight, bias=None):
        deform_conv2d = pytest.importorskip("torchvision.ops").deform_conv2d
        return deform_conv2d(input, offset, weight, bias, *self.window, mask)


@dataclass
class Grouped(Deform):
    """With weight groups, each with ``outputs`` output channels, and perhaps without a mask."""

    weight_groups: int = 2
    masked: bool = False

    def tensors(self):
        input, offset, mask, *_ = super().tensors()
        sizes = (self.outputs * self.weight_groups, input.size(1) // self.weight_groups)
        return [input, offset, *[mask] * self.masked, *self.filters(*sizes)]

    def _call(self, function, input, offset, *rest):
        mask, weight, bias = [*[None] * (not self.masked), *rest, None][:3]
        return function(input, offset, weight, bias, *self.window, mask)

    def ours(self, *tensors):
        return self._call(ops.deform_conv2d, *tensors)

    def reference(self, *tensors):
        return self._call(pytest.importorskip("torchvision.ops").deform_conv2d, *tensors)


@dataclass
class Depthwise(Convolution):
    size: tuple = (3, 4, 5)
    kernel: tuple = (3, 3, 3)
    stride: tuple = (1, 1, 1)
    padding: tuple = (1, 1, 1)
    dilation: tuple = (1, 1, 1)
    channels: int = 3
    multiplier: int = 2

    def tensors(self):
        input = torch.randn(self.batch, self.channels, *self.size)
        return [input, *self.filters(self.channels * self.multiplier, 1)]

    def ours(self, input, weight, bias=None):
        return ops.depthwise_conv3d(input, weight, bias, *self.window)

    def reference(self, input, weight, bias=None):
        return F.conv3d(input, weight, bias, *self.window, self.channels)


@st.composite
def geometries(draw, spare):
    """Arguments of a `Convolution` whose axes are at most ``spare`` longer than they need be."""
    axes = []
    for most in spare:
        kernel, stride, dilation = (draw(st.sampled_from([1, 1, 2, 3, top])) for top in (5, 4, 1))
        padding = draw(st.integers(0, 3))
        least = max(1, dilation * (kernel - 1) + 1 - 2 * padding)
        axes.append((least + draw(st.integers(0, most)), kernel, stride, padding, dilation))
    return *zip(*axes, strict=True), draw(st.integers(1, 3)), draw(st.booleans())


def leaves(tensors, *to):
    return [tensor.detach().to(*to).requires_grad_() for tensor in tensors]


def results(function, tensors, grad=None):
    """The output, and the gradient of each tensor that requires one."""
    output = function(*tensors)
    if grad is None:
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    sources = [tensor for tensor in tensors if tensor.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, sources, grad.to(output))]


def expected(case, tensors):
    """`results` from the reference, on the same values in fp64."""
    wanted = [True, *(tensor.requires_grad for tensor in tensors)]
    everything = results(
        case.reference, [t.contiguous() for t in leaves(tensors, "cpu", torch.double)]
    )
    return [result for result, flag in zip(everything, wanted, strict=True) if flag]


def assert_agree(got, wanted, dtype):
    """Each error is small beside the largest value of its tensor, or beside 1."""
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        limit = TOLERANCE[dtype] * max(1, theirs.abs().max().item())
        assert ours.shape == theirs.shape, index
        assert (ours.cpu().double() - theirs.cpu()).abs().max() <= limit, index


def assert_matches(case, tensors):
    got = results(case.ours, tensors)
    assert got[0].dtype == tensors[0].dtype
    assert_agree(got, expected(case, tensors), tensors[0].dtype)


def relative_error(ours, theirs):
    return ((ours.cpu().double() - theirs).norm() / theirs.norm()).item()


@contextlib.contextmanager
def deterministic(enabled=True):
    """On a GPU this also keeps a depthwise convolution on our kernels."""
    torch.use_deterministic_algorithms(enabled, warn_only=True)  # cuBLAS would want a setting
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
