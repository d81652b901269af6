"""NMS, RoIAlign, RoIPool and the focal loss. test_deform_extensions.py has the rest of ``_C``."""

import math
import re
import sys

import pytest
import torch

from apex_compat._catalog.extensions import STAND_INS
from apex_compat.ops import _torch_private
from apex_compat.ops import maskrcnn_ext as _C

from . import definitions
from .reference import DTYPES, LAYOUTS, assert_agree

pytest.importorskip("torchvision")

Z = torch.zeros
EVERY_DTYPE = pytest.mark.parametrize(("dtype", "layout"), [*zip(DTYPES, LAYOUTS, strict=True)])
# Inside, with halves to round, over two edges, backwards, under a pixel, and wholly outside.
ROIS = torch.tensor(
    [
        [0, 1, 2, 9, 8],
        [1, 1, 3, 7, 11],
        [1, -5, 3.25, 20, 7],
        [0, 8, 8, 3, 3],
        [0, 4.25, 4.25, 4.5, 4.5],
        [1, 40, 40, 50, 50],
    ]
)


def test_the_table_lists_its_fourteen_functions():
    assert sorted(_C.__all__) == sorted(STAND_INS["_C"].functions)
    assert len(_C.__all__) == 14
    with pytest.raises(AttributeError, match=r"'soft_nms'.*fork"):
        _C.soft_nms()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nms_keeps_whole_pixel_boxes_in_index_order(device, dtype):
    corners = torch.randint(0, 12, (60, 2))
    boxes = torch.cat([corners, corners + torch.randint(0, 8, (60, 2))], 1) * 8
    scores = torch.randperm(60)
    given = boxes.to(device, dtype)
    kept = _C.nms(given, scores.to(device).half(), 0.31)
    assert kept.tolist() == definitions.nms(boxes, scores, lambda iou: iou > 0.31)
    assert (kept.dtype, kept.device.type) == (torch.int64, device)
    assert given.tolist() == boxes.tolist()


def test_nms_of_large_half_boxes_does_not_overflow(device):
    boxes = torch.tensor([[0, 0, 800, 800], [8, 8, 800, 800]], device=device).half()
    assert _C.nms(boxes, boxes.new_tensor([0.2, 0.9]), 0.5).tolist() == [1]


@pytest.mark.parametrize(("width", "threshold"), [(5, 0.5), (7, 0.7), (3, 0.3)])
def test_an_overlap_at_the_threshold_suppresses_only_on_a_cpu(device, width, threshold):
    boxes = torch.tensor([[0.0, 0, 9, 0], [0, 0, width - 1, 0]], device=device)
    scores = boxes.new_tensor([0.9, 0.1])
    assert _C.nms(boxes, scores, threshold + 1e-6).tolist() == [0, 1]
    if device == "cpu" or threshold == 0.5:  # only that one is exact in fp32
        assert _C.nms(boxes, scores, threshold).tolist() == ([0] if device == "cpu" else [0, 1])


@EVERY_DTYPE
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_follows_its_definition(device, dtype, layout, ratio):
    input, grad = torch.randn(2, 3, 6, 7).to(dtype), torch.randn(6, 3, 2, 3).to(dtype)
    exact = input.double().requires_grad_()
    wanted = definitions.roi_align(exact, ROIS, 0.5, (2, 3), ratio)
    rois = layout(ROIS.to(device, torch.half if ratio else torch.float))
    got = [
        _C.roi_align_forward(layout(input.to(device)), rois, 0.5, 2, 3, ratio),
        _C.roi_align_backward(layout(grad.to(device)), rois, 0.5, 2, 3, *input.shape, ratio),
    ]
    assert [tensor.dtype for tensor in got] == [dtype, dtype]
    assert_agree(got, [wanted, *torch.autograd.grad(wanted, exact, grad.double())], dtype)


@EVERY_DTYPE
def test_roi_pool_follows_its_definition(device, dtype, layout):
    input, grad = torch.randn(2, 3, 6, 7).round().to(dtype), torch.randn(6, 3, 2, 4).to(dtype)
    exact = input.double().requires_grad_()
    wanted, places = definitions.roi_pool(exact, ROIS, 0.5, (2, 4))
    input, rois = layout(input.to(device)), ROIS.to(device)
    output, argmax = _C.roi_pool_forward(input, rois, 0.5, 2, 4)
    back = _C.roi_pool_backward(
        layout(grad.to(device)), input, rois, argmax, 0.5, 2, 4, *input.shape
    )
    assert (output.dtype, back.dtype, argmax.dtype) == (dtype, dtype, torch.int32)
    assert argmax.tolist() == places.tolist()
    assert_agree(
        [output, back], [wanted, *torch.autograd.grad(wanted, exact, grad.double())], dtype
    )


def test_the_gradients_of_many_half_rois_add_up_in_fp32(device):
    rois, grad = Z(4096, 5, device=device), torch.ones(4096, 1, 1, 1, device=device).half()
    assert _C.roi_align_backward(grad, rois, 1.0, 1, 1, 1, 1, 1, 1, 1).item() == 4096


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_roi_that_overflowed_gives_nan_and_leaves_the_others(device, bad):
    input, rois = torch.randn(2, 3, 6, 7, device=device), ROIS.to(device, copy=True)
    rois[0, 3] = bad
    for pool in (
        lambda rois: _C.roi_align_forward(input, rois, 0.5, 2, 2, 0),
        lambda rois: _C.roi_pool_forward(input, rois, 0.5, 2, 2)[0],
    ):
        assert pool(rois)[0].isnan().all()
        assert torch.equal(pool(rois)[1:], pool(rois[1:]))
    grad = input.new_ones(6, 3, 2, 2)
    assert _C.roi_align_backward(grad, rois, 0.5, 2, 2, *input.shape, 0).isnan().any()


@EVERY_DTYPE
@pytest.mark.parametrize(("gamma", "alpha"), [(2.0, 0.25), (0.0, 0.5), (0.5, 0.9)])
def test_the_focal_loss_follows_its_definition(device, dtype, layout, gamma, alpha):
    logits, grad = (4 * torch.randn(6, 3)).to(dtype), torch.randn(6, 3)
    targets = torch.tensor([1, 0, -1, 3, 2, 0], dtype=torch.int32)
    exact = logits.double().requires_grad_()
    wanted = definitions.focal_loss(exact, targets, gamma, alpha)
    given = layout(logits.to(device)), targets.to(device)
    losses = _C.sigmoid_focalloss_forward(*given, 3, gamma, alpha)
    back = _C.sigmoid_focalloss_backward(*given, grad.to(device), 3, gamma, alpha)
    assert (losses.dtype, back.dtype) == (torch.promote_types(dtype, torch.float), dtype)
    torch.testing.assert_close(losses.cpu().double(), wanted.detach(), rtol=1e-5, atol=1e-12)
    assert_agree([back], torch.autograd.grad(wanted, exact, grad.double()), dtype)
    assert torch.equal(given[0].cpu(), logits)


def test_the_focal_loss_of_extreme_logits_is_the_originals(device):
    logits = torch.tensor([[-200.0, 200], [200, -200], [math.nan, math.inf]], device=device)
    targets = torch.tensor([1, 1, -1], device=device)
    losses = _C.sigmoid_focalloss_forward(logits, targets, 2, 2.0, 0.25)
    back = _C.sigmoid_focalloss_backward(logits, targets, torch.ones_like(logits), 2, 2.0, 0.25)
    assert losses.flatten().tolist() == pytest.approx([126 * math.log(2) / 4, 150, 0, 0, 0, 0])
    assert back.flatten().tolist() == pytest.approx([-0.25, 0.75, 0, 0, 0, 0])


@pytest.mark.parametrize("batch", [0, 2])
def test_nothing_in_gives_nothing_out(device, batch):
    input, rois = torch.randn(batch, 3, 6, 7, device=device).half(), Z(0, 5, device=device)
    kept = _C.nms(rois[:, 1:], rois[:, 0], 0.5)
    assert (kept.shape, kept.dtype, kept.device.type) == ((0,), torch.int64, "cpu")
    aligned = _C.roi_align_forward(input, rois, 0.5, 2, 4, 2)
    pooled, argmax = _C.roi_pool_forward(input, rois, 0.5, 2, 4)
    assert aligned.shape == pooled.shape == argmax.shape == (0, 3, 2, 4)
    for back in (
        _C.roi_align_backward(aligned, rois, 0.5, 2, 4, *input.shape, 2),
        _C.roi_pool_backward(pooled, input, rois, argmax, 0.5, 2, 4, *input.shape),
    ):
        assert torch.equal(back, torch.zeros_like(input))
    labels = rois[:, 0].int()
    assert _C.sigmoid_focalloss_forward(rois, labels, 5, 2.0, 0.25).shape == (0, 5)
    assert _C.sigmoid_focalloss_backward(rois, labels, rois, 5, 2.0, 0.25).shape == (0, 5)


X, BINS, LABELS = Z(2, 3, 6, 7), Z(6, 3, 2, 2), Z(4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "arguments", "says"),
    [
        ("nms", (Z(3, 5), Z(3), 0.5), "boxes has shape [3, 5], but must have shape [3, 4]"),
        ("nms", (Z(3, 4), Z(2), 0.5), "scores has shape [2], but must have shape [3]"),
        ("nms", (Z(3, 4).long(), Z(3), 0.5), "boxes is torch.int64"),
        ("roi_align_forward", (X, ROIS[:, 1:], 1.0, 2, 2, 2), "rois has shape [6, 4]"),
        ("roi_align_forward", (X[:1], ROIS, 1.0, 2, 2, 2), "rois names image 1"),
        ("roi_align_forward", (X[0], ROIS, 1.0, 2, 2, 2), "must have 4 dimensions"),
        ("roi_pool_forward", (X, -ROIS, 1.0, 2, 2), "rois names image -1"),
        ("roi_pool_forward", (X, ROIS, 1.0, 2, 0), "pooled_width is 0"),
        ("roi_align_backward", (BINS, ROIS, 1.0, 2, 2, 2, 4, 6, 7, 2), "grad has shape"),
        ("roi_align_backward", (BINS, ROIS, 1.0, 2, 2, 1, 3, 6, 7, 2), "rois names image 1"),
        ("roi_pool_backward", (BINS, X, ROIS, BINS, 1.0, 2, 2, *X.shape), "must be torch.int32"),
        (
            "roi_pool_backward",
            (BINS, X, ROIS, BINS.int(), 1.0, 2, 2, 2, 3, 5, 5),
            "input has shape",
        ),
        ("sigmoid_focalloss_forward", (Z(4, 3), LABELS, 2, 2.0, 0.25), "must have shape [4, 2]"),
        ("sigmoid_focalloss_forward", (Z(3, 3), LABELS, 3, 2.0, 0.25), "targets has shape [4]"),
        ("sigmoid_focalloss_forward", (Z(4, 3), Z(4), 3, 2.0, 0.25), "must hold integers"),
        ("sigmoid_focalloss_backward", (Z(4, 3), LABELS, Z(4, 1), 3, 2.0, 0.25), "d_losses has"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named(function, arguments, says):
    with pytest.raises(ValueError, match=re.escape(says)):
        getattr(_C, function)(*arguments)


def test_a_missing_torchvision_or_operator_is_named(monkeypatch):
    with pytest.raises(RuntimeError, match="has no operator _renamed"):
        _torch_private.torchvision_operator("_renamed")
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ImportError, match="Install the torchvision"):
        _C.nms(Z(1, 4), Z(1), 0.5)
