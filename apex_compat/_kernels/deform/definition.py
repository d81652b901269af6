"""Deformable sampling in plain torch.

A sample is one tap of one deformable group at one output pixel. Its row of the column buffer holds
the group's channels, read bilinearly at the displaced position and multiplied by the mask.

The columns are [pixels, slices, taps, channels of a slice]. A slice lies within one deformable
group and one weight group, so that the columns of each weight group are contiguous.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..windows import Window, dense, wide

#: An offset this long is outside any image, and a shorter one is safe to add to a position.
FAR = 2.0**30


class Samples(NamedTuple):
    """The samples of a run of output pixels, counted through the whole batch from ``first``."""

    #: [batch, height, width, groups, channels of a group], contiguous like the next two.
    image: Tensor
    #: [pixels, groups, taps, 2], in the wide dtype: down, then right.
    offset: Tensor
    #: [pixels, groups, taps], in the wide dtype. None stands for ones.
    mask: Tensor | None
    window: Window
    output_size: tuple[int, ...]
    #: How many channels a slice has.
    width: int
    first: int = 0

    @classmethod
    def of(
        cls,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None,
        window: Window,
        weight_groups: int = 1,
    ) -> "Samples":
        """All the samples of a convolution, from tensors shaped as its arguments are."""
        taps = window.kernel[0] * window.kernel[1]
        groups, dtype = offset.size(1) // (2 * taps), wide(input.dtype)
        return cls(
            input.permute(0, 2, 3, 1).contiguous().unflatten(3, (groups, -1)),
            as_rows(offset, dtype).unflatten(1, (groups, taps, 2)),
            None if mask is None else as_rows(mask, dtype).unflatten(1, (groups, taps)),
            window,
            tuple(offset.shape[2:]),
            input.size(1) // math.lcm(groups, weight_groups),
        )

    def part(self, pixels: slice) -> "Samples":
        first = self.first + pixels.start
        mask = None if self.mask is None else self.mask[pixels]
        return self._replace(offset=self.offset[pixels], mask=mask, first=first)


def as_rows(maps: Tensor, dtype: torch.dtype) -> Tensor:
    """[batch, channels, height, width] as a contiguous [pixels, channels]."""
    return dense(maps.permute(0, 2, 3, 1), dtype).flatten(0, 2)


def as_matrix(weight: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """The weight as [outputs, slices * taps * ``width``], the order of a weight group's columns."""
    return dense(weight.unflatten(1, (-1, width)).permute(0, 1, 3, 4, 2), dtype).flatten(1)


def by_group(rows: Tensor, weight_groups: int) -> Tensor:
    """A view of [pixels, values] as [weight groups, pixels, values of a weight group]."""
    return rows.unflatten(1, (weight_groups, -1)).transpose(0, 1)


class _Corners(NamedTuple):
    """The four pixels around each sample, on a leading pair of axes: top or bottom, left or right.

    ``row`` indexes the image flattened to [-1, channels of a group], and is 0 unless ``inside``.
    """

    row: Tensor
    inside: Tensor
    along_y: Tensor
    along_x: Tensor

    def read(self, image: Tensor) -> Tensor:
        values = image.flatten(0, 3)[self.row].to(self.along_y.dtype)
        return torch.where(self.inside[..., None], values, 0)


def _corners(samples: Samples) -> _Corners:
    image, offset, _, window, (out_height, out_width), _, first = samples
    _, height, width, groups, _ = image.shape
    pixel = torch.arange(first, first + len(offset), device=image.device)[:, None, None]
    group = torch.arange(groups, device=image.device)[:, None]
    tap = torch.arange(offset.size(2), device=image.device)
    side = torch.arange(2, device=image.device)[:, None, None, None]

    # Whole pixels are added as integers, so the fraction is exact on a map of any size.
    near = (offset.abs() < FAR).all(-1)
    offset = torch.where(near[..., None], offset, 0)
    whole = offset.detach().floor()
    places = (pixel // out_width % out_height, pixel % out_width)
    taps = (tap // window.kernel[1], tap % window.kernel[1])
    y, x = (
        places[axis] * window.stride[axis]
        + (taps[axis] * window.dilation[axis] - window.padding[axis])
        + (whole[..., axis].long() + side)
        for axis in (0, 1)
    )
    y = y[:, None]
    inside = near & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    row = ((pixel // (out_height * out_width) * height + y) * width + x) * groups + group
    down, right = (offset - whole).unbind(-1)
    along_y, along_x = torch.stack([1 - down, down])[:, None], torch.stack([1 - right, right])
    return _Corners(row * inside, inside, along_y, along_x)


def _weights(samples: Samples, corners: _Corners) -> Tensor:
    weights = corners.along_y * corners.along_x
    return (weights if samples.mask is None else weights * samples.mask)[..., None]


def _columns(samples: Samples) -> Tensor:
    corners = _corners(samples)
    values = (corners.read(samples.image) * _weights(samples, corners)).sum((0, 1))
    return values.unflatten(3, (-1, samples.width)).transpose(2, 3).flatten(1)


def _by_sample(samples: Samples, columns: Tensor) -> Tensor:
    """The columns as [pixels, groups, taps, channels of a group]."""
    _, groups, taps, _ = samples.offset.shape
    return columns.unflatten(1, (groups, -1, taps, samples.width)).transpose(2, 3).flatten(3)


def sample(samples: Samples, columns: Tensor) -> None:
    """Fill ``columns``, which is [pixels, taps * channels]."""
    columns.copy_(_columns(samples))


def differentiate(
    samples: Samples, columns: Tensor, d_offset: Tensor, d_mask: Tensor | None
) -> None:
    """From the gradient in ``columns``, fill the other two, and then do what `sample` does."""
    corners = _corners(samples)
    products = (corners.read(samples.image) * _by_sample(samples, columns)).sum(-1)
    rows, sides = (products * corners.along_x).sum(1), (products * corners.along_y).sum(0)
    d_offset.copy_(torch.stack([rows[1] - rows[0], sides[1] - sides[0]], -1))
    if samples.mask is not None and d_mask is not None:
        d_mask.copy_((sides * corners.along_x).sum(0))
        d_offset.mul_(samples.mask[..., None])
    sample(samples, columns)


def scatter(samples: Samples, columns: Tensor, d_image: Tensor, in_order: bool) -> None:
    """Add the gradient in ``columns`` to ``d_image``, in a repeatable order if ``in_order``.

    Here that is left to ``index_add_``, which obeys ``torch.use_deterministic_algorithms``.
    """
    corners = _corners(samples)
    shares = _weights(samples, corners) * _by_sample(samples, columns)
    shares = torch.where(corners.inside[..., None], shares, 0)
    d_image.flatten(0, 3).index_add_(0, corners.row.flatten(), shares.flatten(0, 4))


def convolve(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
) -> Tensor:
    """The whole convolution, for autograd to differentiate as often as it likes."""
    dtype, groups = wide(input.dtype), input.size(1) // weight.size(1)
    samples = Samples.of(input.to(dtype), offset, mask, window, groups)
    matrices = as_matrix(weight, samples.width, dtype).unflatten(0, (groups, -1))
    rows = (by_group(_columns(samples), groups) @ matrices.mT).transpose(0, 1).flatten(1)
    if bias is not None:
        rows = rows + bias.to(dtype)
    return rows.unflatten(0, (len(input), *samples.output_size)).permute(0, 3, 1, 2).to(input.dtype)
