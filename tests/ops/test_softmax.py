"""Values on every backend. test_cuda_sources.py runs this file again under the sanitizers."""

import math
import re

import pytest
import torch
from torch.testing import assert_close

from apex_compat import _kernels
from apex_compat import scaled_masked_softmax_cuda as masked
from apex_compat import scaled_softmax_cuda as plain
from apex_compat import scaled_upper_triang_masked_softmax_cuda as causal
from apex_compat._kernels.runtime import devices
from apex_compat._kernels.runtime.cpu import CpuBackend

from .reference import DTYPES, TOLERANCE

Z = torch.zeros
EVERY_DTYPE = pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)


def softmax(scores):
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def check(module, x, mask, scale, device, layout=torch.clone):
    """Both passes against fp64. Probabilities are held to their own size, however small."""
    scores = x.double() * scale
    if module is causal:
        wanted = softmax(scores.masked_fill(torch.ones_like(scores).triu(1) == 1, -math.inf))
    elif module is masked:
        wanted = softmax(scores.masked_fill(mask == 1, -10000)) * (mask == 0).any(-1, keepdim=True)
    else:
        wanted = softmax(scores)
    masks = [] if mask is None else [layout(mask.to(device))]
    y = module.forward(layout(x.to(device)), *masks, torch.tensor(scale))
    tolerance, least = TOLERANCE[x.dtype], 1e-7 if x.dtype is torch.half else 1e-30
    assert_close(y.cpu().double(), wanted, rtol=tolerance, atol=least)

    grad, exact = torch.randn(x.shape).to(x.dtype), y.cpu().double()
    wanted = scale * exact * (grad - (grad * exact).sum(-1, keepdim=True))
    d_x = module.backward(layout(grad.to(device)), layout(y), scale)
    assert (y.dtype, d_x.dtype) == (x.dtype, x.dtype)
    assert_close(d_x.cpu().double(), wanted, rtol=tolerance, atol=least + tolerance / 10)


@EVERY_DTYPE
@pytest.mark.parametrize("keys", [1, 3, 8, 37, 136, 1040, 2055, 16400])
def test_any_row_length(kernel_device, dtype, keys):
    x = (3 * torch.randn((2, 2, 3, keys) if keys < 1000 else (2, 1, 1, keys))).to(dtype)
    mask = torch.rand(2, 1, *x.shape[2:]) < 0.4
    mask[1, 0, 0] = True
    check(plain, x, None, 0.75, kernel_device)
    check(masked, x, mask, 0.75, kernel_device)
    check(masked, x, mask[:1].byte(), -1.5, kernel_device, misaligned)


@EVERY_DTYPE
@pytest.mark.parametrize("side", [1, 7, 40])
def test_a_causal_row_ends_at_the_diagonal(kernel_device, dtype, side):
    x = (3 * torch.randn(3, side, side)).to(dtype)
    check(causal, x, None, 0.5, kernel_device)
    rubbish = torch.full_like(x, math.nan).triu(1).to(kernel_device)
    x = x.to(kernel_device)
    y = causal.forward(x + rubbish, 0.5)
    assert torch.equal(y, causal.forward(x, 0.5))
    assert torch.equal(causal.backward(x + rubbish, y, 0.5), causal.backward(x, y, 0.5))


def test_fp64_and_strided_tensors(kernel_device):
    x, mask = torch.randn(2, 2, 5, 5), torch.rand(2, 1, 5, 5) < 0.3
    check(masked, x.double(), mask, 0.5, kernel_device)
    check(masked, x, mask, 0.5, kernel_device, lambda tensor: tensor.mT.contiguous().mT)


def test_a_gradient_of_another_dtype_is_not_rounded_first(kernel_device):
    y = torch.full((1, 1, 1, 2), 0.5, device=kernel_device).half()
    grad = torch.tensor([[[[1e5 + 4, 1e5]]]], device=kernel_device)
    assert_close(plain.backward(grad, y, 1.0), y.new_tensor([[[[1, -1]]]]))


def test_scores_beyond_the_range_of_half_and_non_finite_ones(kernel_device):
    rows = [[6e4, 6e4, -6e4], [0, -math.inf, 0], [0, math.inf, 0], [math.nan, 0, 0], [-6e4] * 3]
    x = torch.tensor([[rows]], device=kernel_device).half()
    wanted = [[0.5, 0.5, 0], [0.5, 0, 0.5], [math.nan] * 3, [math.nan] * 3, [1 / 3] * 3]
    assert_close(plain.forward(x, 8.0), x.new_tensor([[wanted]]), equal_nan=True)
    # A masked score is -10000, whatever it was.
    mask = torch.tensor([[[[0, 0, 1], [0, 1, 0], [0, 1, 0], [1, 0, 0], [0, 0, 1]]]]).byte()
    wanted[2:] = [[0.5, 0, 0.5], [0, 0.5, 0.5], [0, 0, 1]]
    assert_close(masked.forward(x, mask.to(kernel_device), 8.0), x.new_tensor([[wanted]]))


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 2, 3, 0)])
def test_empty_scores(kernel_device, shape):
    x = Z(shape, device=kernel_device)
    assert (
        masked.forward(x, x[:, :1].bool(), 1.0).shape == masked.backward(x, x, 1.0).shape == shape
    )


def test_results_do_not_depend_on_the_number_of_threads():
    x, threads, found = torch.randn(3, 151, 151), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(causal.backward(x, causal.forward(x, 0.5), 0.5))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)
    check(causal, x, None, 0.5, "cpu")


@pytest.mark.slow
def test_a_cpu_with_narrow_vectors_gets_the_same_results(monkeypatch):
    monkeypatch.setitem(devices.backends, torch.device("cpu"), CpuBackend("baseline"))
    for dtype in DTYPES[:3]:
        check(masked, torch.randn(2, 2, 3, 37).to(dtype), torch.rand(2, 1, 3, 37) < 0.5, 2.0, "cpu")


def test_megatron_may_always_take_the_fused_path():
    assert 197 % masked.get_batch_per_block(197, 197, 3, 5) == 0


X, MASK = Z(2, 3, 4, 5), Z(2, 1, 4, 5, dtype=torch.bool)


@pytest.mark.parametrize(
    ("function", "arguments", "says"),
    [
        (plain.forward, (X[0], 1.0), "must have 4 dimensions"),
        (plain.forward, (X.long(), 1.0), "input is torch.int64"),
        (plain.forward, (X, Z(2)), "scale has shape [2]"),
        (plain.backward, (X[:1], X, 1.0), "grad has shape [1, 3, 4, 5]"),
        (masked.forward, (X, MASK.float(), 1.0), "must be bool or uint8"),
        (masked.forward, (X, MASK.to("meta"), 1.0), "must be bool or uint8 on cpu"),
        (masked.forward, (X, MASK[:, :, :1], 1.0), "must have shape [2, 1, 4, 5]"),
        (masked.forward, (X, X.bool(), 1.0), "must have shape [2, 1, 4, 5]"),
        (causal.forward, (X, 1.0), "must have 3 dimensions"),
        (causal.backward, (X[0], X[0], 1.0), "as many queries as keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named_before_any_launch(function, arguments, says):
    _kernels.reset_usage()
    with pytest.raises(ValueError, match=re.escape(says)):
        function(*arguments)
    assert _kernels.usage() == []
