"""Deformable convolution as sampling and matrix products, over a bounded column buffer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..products import add_product
from ..windows import Window, blocks_for, must_repeat, stored_as, wide
from .definition import Samples, as_matrix, as_rows, by_group
from .launch import DIFFERENTIATE, SAMPLE, SCATTER, column_dtype

#: A CPU's buffer should stay in its cache. A GPU's must outlast the launch of the next part.
COLUMN_BYTES = {"cpu": 4 << 20, "gpu": 128 << 20}


def forward(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
) -> Tensor:
    """The output, in the input's dtype and memory format. The weight's shape gives its groups."""
    device, dtype, groups = input.device, column_dtype(input), input.size(1) // weight.size(1)
    samples = Samples.of(input, offset, mask, window, groups)
    matrices = as_matrix(weight, samples.width, dtype).unflatten(0, (groups, -1)).mT
    bias = None if bias is None else bias.to(dtype)
    shape = (len(input), len(weight), *samples.output_size)
    output = torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)
    rows = output.permute(0, 2, 3, 1).view(-1, len(weight))
    for pixels, part, columns in _parts(samples, dtype):
        SAMPLE(device, part, columns)
        _multiply(columns, matrices, bias, rows[pixels])
    return stored_as(input, output)


def backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of each tensor from ``input`` on, in any dtype and format, if it is wanted."""
    rows = as_rows(grad, column_dtype(input))
    samples = Samples.of(input, offset, mask, window, input.size(1) // weight.size(1))
    d_image, d_offset, d_mask, d_matrix = _sampled_gradients(rows, samples, weight, wanted)
    d_input, d_weight = None, None
    if d_image is not None:
        d_input = d_image.flatten(3).permute(0, 3, 1, 2)
    if d_matrix is not None:
        by_tap = d_matrix.view(len(weight), -1, *window.kernel, samples.width)
        d_weight = by_tap.permute(0, 1, 4, 2, 3).flatten(1, 2)
    pixels = (len(input), *samples.output_size)
    d_offset, d_mask = (
        None if d is None else d.flatten(1).unflatten(0, pixels).permute(0, 3, 1, 2)
        for d in (d_offset, d_mask)
    )
    d_bias = rows.sum(0, dtype=wide(rows.dtype)) if wanted[4] else None
    return [d_input, d_offset, d_mask, d_weight, d_bias]


def _sampled_gradients(
    rows: Tensor, samples: Samples, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of the image, offset, mask and matrix, in the layouts of the kernels."""
    device, in_order = rows.device, must_repeat()
    groups = samples.image.size(3) * samples.image.size(4) // weight.size(1)
    matrices = as_matrix(weight, samples.width, rows.dtype).unflatten(0, (groups, -1))
    d_image = samples.offset.new_zeros(samples.image.shape) if wanted[0] else None
    d_offset = torch.empty_like(samples.offset) if wanted[1] or wanted[2] else None
    d_mask = None if d_offset is None or samples.mask is None else torch.empty_like(samples.mask)
    d_matrix = samples.offset.new_zeros(matrices.shape) if wanted[3] else None
    for pixels, part, columns in _parts(samples, rows.dtype):
        # One buffer serves twice: for the gradient of the columns, and then for the columns.
        if any(wanted[:3]):
            _multiply(rows[pixels], matrices, None, columns)
        if d_image is not None:
            SCATTER(device, part, columns, d_image, in_order)
        if d_offset is not None:
            of_mask = None if d_mask is None else d_mask[pixels]
            DIFFERENTIATE(device, part, columns, d_offset[pixels], of_mask)
        elif d_matrix is not None:
            SAMPLE(device, part, columns)
        if d_matrix is not None:
            add_product(d_matrix, by_group(rows[pixels], groups).mT, by_group(columns, groups))
    return d_image, d_offset, d_mask, d_matrix


def _multiply(rows: Tensor, matrices: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Multiply each weight group's share of the rows by its matrix."""
    groups = len(matrices)
    if groups > 1:
        torch.bmm(by_group(rows, groups), matrices, out=by_group(out, groups))
        if bias is not None:
            out.add_(bias)
    elif bias is None:
        torch.mm(rows, matrices[0], out=out)
    else:
        torch.addmm(bias, rows, matrices[0], out=out)


def _parts(samples: Samples, dtype: torch.dtype) -> Iterator[tuple[slice, Samples, Tensor]]:
    """Runs of pixels of about equal length, each with its share of one column buffer."""
    total, groups, taps, _ = samples.offset.shape
    if total == 0:
        return
    width = groups * taps * samples.image.size(4)
    budget = COLUMN_BYTES["cpu" if samples.image.is_cpu else "gpu"]
    count = blocks_for(total, max(1, budget // (width * dtype.itemsize)))
    length = blocks_for(total, count)
    if length > 64:
        length += -length % 8  # tensor cores want 16-byte aligned operands
    buffer = samples.image.new_empty((min(length, total), width), dtype=dtype)
    for first in range(0, total, length):
        pixels = slice(first, first + length)
        yield pixels, samples.part(pixels), buffer[: total - first]
