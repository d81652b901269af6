"""Deformable position-sensitive RoI pooling, in plain torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from apex_compat._kernels.windows import wide

from . import _checks
from ._library import no_autocast

#: Older releases fail an internal assertion when only the weights of a bag need a gradient.
_BAG_NEEDS_TABLE_GRADIENT = torch.__version__ < "2.7"
_EXTENSION_ORDER = """
    no_trans spatial_scale output_dim group_size pooled_size part_size sample_per_part trans_std
""".split()


class Pooling(NamedTuple):
    """The options of ``dcn_v2_pooling``, in its order."""

    spatial_scale: float
    pooled_size: int
    output_dim: int
    no_trans: bool
    group_size: int
    part_size: int
    sample_per_part: int
    trans_std: float

    @classmethod
    def from_extension(cls, values: Sequence[Any]) -> "Pooling":
        """From the numbers that end a call of a compiled extension, which have another order."""
        return cls(**_checks.named(_EXTENSION_ORDER, values))


class _Axis(NamedTuple):
    """The samples along one axis: [rois, classes, bin row, bin column, sample, neighbour]."""

    pixel: Tensor
    weight: Tensor
    kept: Tensor


def pool(input: Tensor, rois: Tensor, offset: Tensor | None, p: Pooling) -> tuple[Tensor, Tensor]:
    """The pooled bins, and how many samples each kept, as [rois, classes, size, size]."""
    offset = None if p.no_trans else offset
    check(input, rois, offset, p)
    batch, _, height, width = input.shape
    rois = rois.detach().to(wide(input.dtype))
    shifts = _shifts(rois, offset, p)
    classes, cells = shifts.size(1), p.group_size**2
    bins = torch.arange(p.pooled_size, device=input.device)
    x = _axis(rois[:, 1], rois[:, 3], bins + shifts[:, :, 0], width, p)
    y = _axis(rois[:, 2], rois[:, 4], bins[:, None] + shifts[:, :, 1], height, p)

    # One row per pixel, class and position-sensitive cell, and then zeros for dropped samples.
    table = input.to(rois.dtype).reshape(
        batch, classes, p.output_dim // classes, cells, height, width
    )
    table = F.pad(table.permute(0, 1, 3, 4, 5, 2).flatten(0, 4), (0, 0, 0, 1))
    image = rois[:, 0, None, None, None]
    cell = bins * p.group_size // p.pooled_size
    plane = image.long() * classes + torch.arange(classes, device=input.device)[:, None, None]
    plane = plane * cells + cell[:, None] * p.group_size + cell
    row = (plane[..., None, None] * height + y.pixel[..., None]) * width + x.pixel[..., None, :]
    exists = (image >= 0) & (image < batch)
    kept = exists[..., None, None] & y.kept[..., None] & x.kept[..., None, :]
    count = kept.count_nonzero((-2, -1)) // 4
    weight = y.weight[..., None] * x.weight[..., None, :] / count.clamp(min=1)[..., None, None]

    if _BAG_NEEDS_TABLE_GRADIENT and weight.requires_grad and not table.requires_grad:
        table = table + weight[:0].sum()

    # A weighted bag never holds the samples of all channels at once, as indexing would.
    bags = torch.where(kept, row, len(table) - 1).flatten(4).flatten(0, 3)
    sums = F.embedding_bag(bags, table, per_sample_weights=weight.reshape(bags.shape), mode="sum")
    output = sums.unflatten(0, count.shape).permute(0, 1, 4, 2, 3).flatten(1, 2)
    return output.to(input.dtype).contiguous(), count


@torch.no_grad()
def forward(input: Tensor, rois: Tensor, offset: Tensor, p: Pooling) -> tuple[Tensor, Tensor]:
    """`pool` for the extensions: with no graph, and a count for each output channel."""
    with no_autocast(input.device.type):
        output, count = pool(input, rois, offset, p)
    return output, count.repeat_interleave(output.size(1) // count.size(1), dim=1).to(output.dtype)


@torch.enable_grad()
def backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, p: Pooling
) -> tuple[Tensor, ...]:
    """The gradients of the input and the offset. The samples are counted again."""
    sources = [tensor.detach().requires_grad_() for tensor in (input, offset)]
    with no_autocast(input.device.type):
        output, _ = pool(sources[0], rois, sources[1], p)
        _checks.floating_on_one_device(input, grad_output=grad_output)
        _checks.has_shape("grad_output", grad_output, output.shape, "the output's")
        return torch.autograd.grad(output, sources, grad_output, materialize_grads=True)


def _shifts(rois: Tensor, offset: Tensor | None, p: Pooling) -> Tensor:
    """How many bins each bin moves by: [rois, classes, x or y, size, size]."""
    if offset is None:
        return rois.new_zeros(len(rois), 1, 2, p.pooled_size, p.pooled_size)
    part = torch.arange(p.pooled_size, device=rois.device) * p.part_size // p.pooled_size
    by_bin = offset[: len(rois)].to(rois.dtype).index_select(2, part).index_select(3, part)
    return by_bin.unflatten(1, (offset.size(1) // 2, 2)) * (p.trans_std * p.pooled_size)


def _axis(low: Tensor, high: Tensor, bins: Tensor, size: int, p: Pooling) -> _Axis:
    start = _round(low) * p.spatial_scale - 0.5
    length = ((_round(high) + 1) * p.spatial_scale - 0.5 - start).clamp(min=0.1)
    steps = torch.arange(p.sample_per_part, device=low.device, dtype=low.dtype) / p.sample_per_part
    bin_length = (length / p.pooled_size).view(-1, 1, 1, 1, 1)
    position = start.view(-1, 1, 1, 1, 1) + (bins[..., None] + steps) * bin_length
    kept = (position >= -0.5) & (position <= size - 0.5)
    position = torch.where(kept, position, 0).clamp(0, size - 1)
    before, after = position.detach().floor(), position.detach().ceil()
    fraction = position - before
    pairs = ((before.long(), after.long()), (1 - fraction, fraction), (kept, kept))
    return _Axis(*(torch.cat(pair, -1) for pair in pairs))


def _round(x: Tensor) -> Tensor:
    """As C rounds: halves go away from zero, where ``torch.round`` takes them to even."""
    return x.trunc() + (2 * x.frac()).trunc()


def check(input: Tensor, rois: Tensor, offset: Tensor | None, p: Pooling) -> None:
    _checks.at_least(
        1,
        pooled_size=p.pooled_size,
        output_dim=p.output_dim,
        group_size=p.group_size,
        part_size=p.part_size,
        sample_per_part=p.sample_per_part,
    )
    _checks.floating_on_one_device(input, rois=rois, offset=offset)
    _checks.has_axes("input", input, "batch", "channels", "height", "width")
    shape = (input.size(0), p.output_dim * p.group_size**2, *input.shape[2:])
    _checks.has_shape("input", input, shape, "output_dim * group_size ** 2 channels")
    _checks.has_shape("rois", rois, (*rois.shape[:1], 5), "image index, x1, y1, x2, y2")
    if not p.no_trans:
        _check_offset(offset, len(rois), p)
    # A compiled graph cannot look at values. There, a RoI of no image pools to zero.
    if not torch.compiler.is_compiling() and not rois.is_meta:
        _checks.names_an_image(rois, len(input))


def _check_offset(offset: Tensor | None, rois: int, p: Pooling) -> None:
    if offset is None:
        raise _checks.ArgumentError("offset is None, but must be a tensor unless no_trans is set.")
    _checks.has_axes("offset", offset, "batch", "2 * classes", "part_size", "part_size")
    classes = max(offset.size(1) // 2, 1)
    # The original read only the first rows, so code exists that passes more.
    shape = (max(rois, len(offset)), 2 * classes, p.part_size, p.part_size)
    _checks.has_shape("offset", offset, shape, "[rois, 2 * classes, part_size, part_size]")
    _checks.divides("offset's classes", classes, "output_dim", p.output_dim)
