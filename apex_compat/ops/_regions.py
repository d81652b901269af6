"""NMS, RoIAlign and RoIPool with maskrcnn-benchmark's conventions, on torchvision's operators.

Those operators keep coordinates and sums in their input's dtype, so 16-bit tensors are widened.
"""

import functools
import math

import torch
from torch import Tensor

from apex_compat._kernels.windows import dense, wide

from . import _checks
from ._library import no_autocast
from ._torch_private import torchvision_operator

_BINS = "[rois, channels, pooled_height, pooled_width]"


@torch.no_grad()
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The indices of the boxes that are kept, in ascending order. A box includes its last pixel."""
    if boxes.numel() == 0 and scores.numel() == 0:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    _checks.floating_beside("boxes", boxes, scores=scores)
    _checks.has_shape("boxes", boxes, (*boxes.shape[:1], 4), "x1, y1, x2, y2")
    _checks.has_shape("scores", scores, boxes.shape[:1], "one for each box")
    dtype = wide(torch.promote_types(boxes.dtype, scores.dtype))
    corners = boxes.to(dtype, copy=True)
    corners[:, 2:] += 1
    if boxes.is_cpu:
        threshold = _just_below(float(threshold), dtype)
    with no_autocast(boxes.device.type):
        kept = torchvision_operator("nms")(corners, scores.to(dtype), float(threshold))
    return kept.sort().values


@functools.lru_cache(maxsize=32)
def _just_below(threshold: float, dtype: torch.dtype) -> float:
    """On a CPU the original also suppressed at an IoU equal to its fp32 threshold."""
    rounded = torch.tensor(threshold, dtype=torch.float32, device="cpu").to(dtype)
    return rounded.nextafter(rounded - 1).item()


@torch.no_grad()
def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
) -> Tensor:
    """The mean of each bin's bilinear samples, with no half-pixel shift."""
    pooled = (pooled_height, pooled_width)
    _check_forward(input, rois, pooled)
    rois, lost = _usable(rois, input, len(input))
    with no_autocast(input.device.type):
        output = torchvision_operator("roi_align")(
            dense(input, rois.dtype), rois, spatial_scale, *pooled, sampling_ratio, False
        )
    return _spoiled(output, lost).to(input.dtype)


@torch.no_grad()
def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
) -> Tensor:
    """The gradient of the input, in the dtype of ``grad``."""
    pooled, shape = (pooled_height, pooled_width), (batch_size, channels, height, width)
    _check_backward(grad, rois, pooled, shape)
    rois, lost = _usable(rois, grad, batch_size)
    wide_grad = _spoiled(dense(grad, rois.dtype), lost)
    with no_autocast(grad.device.type):
        gradient = torchvision_operator("_roi_align_backward")(
            wide_grad, rois, spatial_scale, *pooled, *shape, sampling_ratio, False
        )
    return gradient.to(grad.dtype)


@torch.no_grad()
def roi_pool_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    """The maximum of each bin, and its place in the channel. An empty bin gives 0 and -1."""
    pooled = (pooled_height, pooled_width)
    _check_forward(input, rois, pooled)
    rois, lost = _usable(rois, input, len(input))
    with no_autocast(input.device.type):
        output, argmax = torchvision_operator("roi_pool")(
            dense(input, rois.dtype), rois, spatial_scale, *pooled
        )
    return _spoiled(output, lost).to(input.dtype), argmax


@torch.no_grad()
def roi_pool_backward(
    grad: Tensor,
    input: Tensor,
    rois: Tensor,
    argmax: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
) -> Tensor:
    """The gradient of the input, in the dtype of ``grad``."""
    pooled, shape = (pooled_height, pooled_width), (batch_size, channels, height, width)
    _check_backward(grad, rois, pooled, shape)
    _checks.has_shape("input", input, shape, "batch_size, channels, height, width")
    _checks.has_shape("argmax", argmax, grad.shape, _BINS)
    if argmax.dtype is not torch.int32 or argmax.device != grad.device:
        raise _checks.ArgumentError(
            f"argmax is {argmax.dtype} on {argmax.device}, but must be torch.int32 on "
            f"{grad.device}. Pass the tensor that roi_pool_forward returned."
        )
    rois, lost = _usable(rois, grad, batch_size)
    wide_grad = _spoiled(dense(grad, rois.dtype), lost)
    with no_autocast(grad.device.type):
        gradient = torchvision_operator("_roi_pool_backward")(
            wide_grad, rois, argmax.contiguous(), spatial_scale, *pooled, *shape
        )
    return gradient.to(grad.dtype)


def _check_forward(input: Tensor, rois: Tensor, pooled: tuple[int, int]) -> None:
    _checks.floating_on_one_device(input, rois=rois)
    _checks.has_axes("input", input, "batch", "channels", "height", "width")
    _check_bins(rois, pooled)


def _check_backward(
    grad: Tensor, rois: Tensor, pooled: tuple[int, int], shape: tuple[int, int, int, int]
) -> None:
    _checks.floating_beside("grad", grad, rois=rois)
    _check_bins(rois, pooled)
    _checks.at_least(0, batch_size=shape[0])
    _checks.at_least(1, channels=shape[1], height=shape[2], width=shape[3])
    _checks.has_shape("grad", grad, (len(rois), shape[1], *pooled), _BINS)


def _check_bins(rois: Tensor, pooled: tuple[int, int]) -> None:
    _checks.at_least(1, pooled_height=pooled[0], pooled_width=pooled[1])
    if rois.shape != (0,):
        _checks.has_shape("rois", rois, (*rois.shape[:1], 5), "image index, x1, y1, x2, y2")


def _usable(rois: Tensor, values: Tensor, images: int) -> tuple[Tensor, Tensor | None]:
    """RoIs that torchvision can take, and which of them were not finite, if any were.

    It reads out of bounds for a wrong image index or a NaN. A NaN is no error, since a step that
    overflows can give such proposals, and the loss scaler will skip that step.
    """
    rois = dense(rois, wide(values.dtype)).view(-1, 5)
    finite = rois.isfinite().all(1)
    if (finite & (rois[:, 0] >= 0) & (rois[:, 0] < images)).all():
        return rois, None
    _checks.names_an_image(rois, images)
    return torch.where(finite[:, None], rois, 0), ~finite


def _spoiled(bins: Tensor, lost: Tensor | None) -> Tensor:
    return bins if lost is None else bins.masked_fill(lost[:, None, None, None], math.nan)
