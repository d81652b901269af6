"""The geometry that the depthwise kernels take, and how the CPU cuts it into tiles."""

import functools
import math
from ctypes import c_int32, c_int64
from typing import Any

import torch
from torch import Tensor

from ..runtime import Pointer, struct
from ..windows import Window, blocks_for

_VOLUME = struct(
    "Volume",
    data=Pointer,
    **dict.fromkeys(["batch_stride", "channel_stride", "copy_stride"], c_int64),
    stride=c_int64 * 3,
    copies=c_int32,
    size=c_int32 * 3,
)
CORRELATION = struct(
    "Correlation",
    source=_VOLUME,
    target=_VOLUME,
    batch=c_int64,
    channels=c_int32,
    reversed=c_int32,
    **dict.fromkeys(["kernel", "stride", "origin", "dilation", "spacing"], c_int32 * 3),
)
TILING = struct(
    "Tiling", scratch=Pointer, slots=c_int64, workers=c_int32, tile=c_int32 * 3, box=c_int32 * 3
)

#: ``kOutputs`` in cpu/depthwise.cpp.
_ROW_MULTIPLE = 8
#: The widest vector of any CPU.
_SLOT_BYTES = 64
#: The points of a box, which should stay in a core's L2 cache at one vector each.
BOX_POINTS = 6144

Triple = tuple[int, ...]


def to_output(input: Tensor, output: Tensor, window: Window) -> Any:
    """The correlation that is the convolution itself."""
    origin = tuple(-padding for padding in window.padding)
    # A stride that is never taken must not size a box.
    stride = tuple(s if n > 1 else 1 for s, n in zip(window.stride, output.shape[2:], strict=True))
    geometry = (window.kernel, stride, origin, window.dilation, (1, 1, 1))
    return _correlation(input, output, input.size(1), False, geometry)


def to_input(grad: Tensor, d_input: Tensor, window: Window) -> Any:
    """The correlation that takes the output's gradient to the input's."""
    origin = tuple(pad - span for pad, span in zip(window.padding, window.span, strict=True))
    geometry = (window.kernel, (1, 1, 1), origin, window.dilation, window.stride)
    return _correlation(grad, d_input, d_input.size(1), True, geometry)


def _correlation(
    source: Tensor, target: Tensor, channels: int, reverse: bool, geometry: tuple[Triple, ...]
) -> Any:
    volumes = _volume(source, channels), _volume(target, channels)
    return CORRELATION(*volumes, source.size(0), channels, reverse, *geometry)


def _volume(tensor: Tensor, channels: int) -> Any:
    stride, size, copies = tensor.stride(), tuple(tensor.shape[2:]), tensor.size(1) // channels
    return _VOLUME(
        tensor.data_ptr(), stride[0], stride[1] * copies, stride[1], stride[2:], copies, size
    )


def tiling(c: Any) -> tuple[Any, Tensor, int]:
    """The tiling of a correlation, its scratch memory, and how many tiles the batch has."""
    size, copies = tuple(c.target.size), c.source.copies
    span = tuple((k - 1) * d for k, d in zip(c.kernel, c.dilation, strict=True))
    tile, box = _tile_and_box(size, tuple(c.stride), span, BOX_POINTS // copies)
    tiles = c.batch * math.prod(map(blocks_for, size, tile))
    slots = math.prod(tile) + copies * (math.prod(box) + 2 * math.prod(c.kernel))
    # Many threads on a small input would otherwise need more memory than an fp32 copy of it.
    per_channel = max(volume.copies * math.prod(volume.size) for volume in (c.source, c.target))
    affordable = 4 * c.batch * c.channels * per_channel // (slots * _SLOT_BYTES)
    workers = min(torch.get_num_threads(), max(2, affordable))
    scratch = torch.empty((workers, slots, _SLOT_BYTES), dtype=torch.uint8, device="cpu")
    return TILING(scratch.data_ptr(), slots, workers, tile, box), scratch, tiles


@functools.lru_cache(maxsize=1024)
def _tile_and_box(size: Triple, stride: Triple, span: Triple, points: int) -> tuple[Triple, Triple]:
    """Halve a tile until its box is small enough, or would be mostly margin."""
    tile, least = list(size), (1, 1, 8 * _ROW_MULTIPLE)
    while True:
        tile[2] += -tile[2] % _ROW_MULTIPLE
        box = tuple((n - 1) * step + s + 1 for n, step, s in zip(tile, stride, span, strict=True))
        depths = {
            axis: tile[axis] * stride[axis] / max(span[axis], 0.5)
            for axis in range(3)
            if tile[axis] > least[axis]
        }
        if math.prod(box) <= points or max(depths.values(), default=0) < 2:
            return tuple(tile), box
        axis = max(depths, key=depths.__getitem__)
        tile[axis] = blocks_for(tile[axis], 2)
