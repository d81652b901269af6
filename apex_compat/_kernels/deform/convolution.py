"""Deformable convolution as sampling and matrix products, over a bounded column buffer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..windows import Window, blocks_for, must_repeat, stored_as, wide
from .definition import Samples, as_matrix, as_rows
from .launch import DIFFERENTIATE, SAMPLE, SCATTER, column_dtype

#: A CPU's buffer should stay in its cache. A GPU's must outlast the launch of the next part.
COLUMN_BYTES = {"cpu": 4 << 20, "gpu": 128 << 20}

_HAS_WIDE_PRODUCT = "dtype" in torch.ops.aten.mm.overloads()


def forward(
    input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    """The output, in the input's dtype and memory format."""
    device, dtype = input.device, column_dtype(input)
    samples = Samples.of(input, offset, mask, window)
    matrix = as_matrix(weight, samples.mask.size(1), dtype).t()
    bias = None if bias is None else bias.to(dtype)
    shape = (len(input), len(weight), *samples.output_size)
    output = torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)
    rows = output.permute(0, 2, 3, 1).view(-1, len(weight))
    for pixels, part, columns in _parts(samples, dtype):
        SAMPLE(device, part, columns)
        if bias is None:
            torch.mm(columns, matrix, out=rows[pixels])
        else:
            torch.addmm(bias, columns, matrix, out=rows[pixels])
    return stored_as(input, output)


def backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of each tensor from ``input`` on, in any dtype and format, if it is wanted."""
    rows = as_rows(grad, column_dtype(input))
    samples = Samples.of(input, offset, mask, window)
    d_image, d_offset, d_mask, d_matrix = _sampled_gradients(rows, samples, weight, wanted)
    d_input, d_weight = None, None
    if d_image is not None:
        d_input = d_image.flatten(3).permute(0, 3, 1, 2)
    if d_matrix is not None:
        by_tap = d_matrix.view(len(weight), samples.mask.size(1), *window.kernel, -1)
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
    matrix = as_matrix(weight, samples.mask.size(1), rows.dtype)
    d_image = samples.mask.new_zeros(samples.image.shape) if wanted[0] else None
    d_offset = torch.empty_like(samples.offset) if wanted[1] or wanted[2] else None
    d_mask = torch.empty_like(samples.mask) if wanted[1] or wanted[2] else None
    d_matrix = samples.mask.new_zeros(matrix.shape) if wanted[3] else None
    for pixels, part, columns in _parts(samples, rows.dtype):
        # One buffer serves twice: for the gradient of the columns, and then for the columns.
        if any(wanted[:3]):
            torch.mm(rows[pixels], matrix, out=columns)
        if d_image is not None:
            SCATTER(device, part, columns, d_image, in_order)
        if d_offset is not None and d_mask is not None:
            DIFFERENTIATE(device, part, columns, d_offset[pixels], d_mask[pixels])
        elif d_matrix is not None:
            SAMPLE(device, part, columns)
        if d_matrix is not None:
            _add_product(d_matrix, rows[pixels].t(), columns)
    return d_image, d_offset, d_mask, d_matrix


def _parts(samples: Samples, dtype: torch.dtype) -> Iterator[tuple[slice, Samples, Tensor]]:
    """Runs of pixels of about equal length, each with its share of one column buffer."""
    total, groups, taps = samples.mask.shape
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


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """``total += a @ b`` without rounding to 16 bits, which a sum over all pixels can overflow."""
    if a.dtype is not total.dtype and _multiplies_into_fp32(a):
        total += torch.mm(a, b, out_dtype=total.dtype)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype))


def _multiplies_into_fp32(half: Tensor) -> bool:
    if not (_HAS_WIDE_PRODUCT and half.is_cuda) or torch.version.hip:
        return False
    return half.dtype is torch.float16 or torch.cuda.get_device_capability(half.device) >= (8, 0)
