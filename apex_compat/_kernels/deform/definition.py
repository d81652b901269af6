"""Deformable sampling in plain torch.

A sample is one tap of one deformable group at one output pixel. Its row of the column buffer holds
the group's channels, read bilinearly at the displaced position and multiplied by the mask.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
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
    #: [pixels, groups, taps], in the wide dtype.
    mask: Tensor
    window: Window
    output_size: tuple[int, ...]
    first: int = 0

    @classmethod
    def of(cls, input: Tensor, offset: Tensor, mask: Tensor, window: Window) -> "Samples":
        """All the samples of a convolution, from tensors shaped as its arguments are."""
        taps = window.kernel[0] * window.kernel[1]
        groups, dtype = mask.size(1) // taps, wide(input.dtype)
        return cls(
            input.permute(0, 2, 3, 1).contiguous().unflatten(3, (groups, -1)),
            as_rows(offset, dtype).unflatten(1, (groups, taps, 2)),
            as_rows(mask, dtype).unflatten(1, (groups, taps)),
            window,
            tuple(mask.shape[2:]),
        )

    def part(self, pixels: slice) -> "Samples":
        first = self.first + pixels.start
        return self._replace(offset=self.offset[pixels], mask=self.mask[pixels], first=first)


def as_rows(maps: Tensor, dtype: torch.dtype) -> Tensor:
    """[batch, channels, height, width] as a contiguous [pixels, channels]."""
    return dense(maps.permute(0, 2, 3, 1), dtype).flatten(0, 2)


def as_matrix(weight: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """The weight as [outputs, groups * taps * channels of a group], the order of the columns."""
    return dense(weight.unflatten(1, (groups, -1)).permute(0, 1, 3, 4, 2), dtype).flatten(1)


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
    image, offset, _, window, (out_height, out_width), first = samples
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


def _columns(samples: Samples) -> Tensor:
    corners = _corners(samples)
    weights = corners.along_y * corners.along_x * samples.mask
    return (corners.read(samples.image) * weights[..., None]).sum((0, 1)).flatten(1)


def sample(samples: Samples, columns: Tensor) -> None:
    """Fill ``columns``, which is [pixels, groups * taps * channels of a group]."""
    columns.copy_(_columns(samples))


def differentiate(samples: Samples, columns: Tensor, d_offset: Tensor, d_mask: Tensor) -> None:
    """From the gradient in ``columns``, fill the other two, and then do what `sample` does."""
    corners = _corners(samples)
    products = (corners.read(samples.image) * columns.view(*d_mask.shape, -1)).sum(-1)
    rows, sides = (products * corners.along_x).sum(1), (products * corners.along_y).sum(0)
    d_mask.copy_((sides * corners.along_x).sum(0))
    d_offset.copy_(torch.stack([rows[1] - rows[0], sides[1] - sides[0]], -1))
    d_offset.mul_(samples.mask[..., None])
    sample(samples, columns)


def scatter(samples: Samples, columns: Tensor, d_image: Tensor, in_order: bool) -> None:
    """Add the gradient in ``columns`` to ``d_image``, in a repeatable order if ``in_order``.

    Here that is left to ``index_add_``, which obeys ``torch.use_deterministic_algorithms``.
    """
    corners = _corners(samples)
    weights = corners.along_y * corners.along_x * samples.mask
    shares = weights[..., None] * columns.view(*samples.mask.shape, -1)
    shares = torch.where(corners.inside[..., None], shares, 0)
    d_image.flatten(0, 3).index_add_(0, corners.row.flatten(), shares.flatten(0, 4))


def convolve(
    input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    """The whole convolution, for autograd to differentiate as often as it likes."""
    dtype = wide(input.dtype)
    samples = Samples.of(input.to(dtype), offset, mask, window)
    matrix = as_matrix(weight, samples.mask.size(1), dtype)
    rows = F.linear(_columns(samples), matrix, None if bias is None else bias.to(dtype))
    return rows.unflatten(0, (len(input), *samples.output_size)).permute(0, 3, 1, 2).to(input.dtype)
