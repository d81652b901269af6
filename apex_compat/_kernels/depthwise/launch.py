"""The three depthwise kernels, and how each is launched."""

import math
from collections.abc import Callable, Iterator
from ctypes import c_int32
from typing import Any

import torch
from torch import Tensor

from ..runtime import Backend, Entry, Family, Kernel, Pointer, pack, struct
from ..runtime.source import Variant
from ..windows import (
    DTYPES,
    VARIANTS,
    WARP,
    Window,
    blocks_for,
    dense,
    empty_as,
    exact_values,
    lanes_for,
    memory_format,
    wide,
)
from . import definition
from .correlation import CORRELATION, TILING, tiling, to_input, to_output

FAMILY = Family("depthwise")

#: ``kThreads`` and ``kRun`` in cuda/depthwise.cu, and its ``kStripOf`` for each width.
_THREADS, _RUN, _STRIP_OF = 128, 32, {1: 8, 4: 4}
#: How many adjacent channels a CUDA thread loads at once, where the layout allows.
WIDTH = 4
_CUDA_VARIANTS = [(dtype, 1) for dtype in DTYPES]
_CUDA_VARIANTS += [(dtype, WIDTH) for dtype in DTYPES if dtype is not torch.float64]


def _entry(function: str, args: str, only: str, **fields: Any) -> Entry:
    layout = struct(args, correlation=CORRELATION, **fields)
    return Entry(function, layout, VARIANTS if only == "cpu" else _CUDA_VARIANTS, _THREADS, only)


_TILES = _entry(
    "depthwise_tiles", "CorrelateTiles", "cpu", tiling=TILING, weight=Pointer, bias=Pointer
)
_FILTER_TILES = _entry("depthwise_filter_tiles", "SumTiles", "cpu", tiling=TILING, sums=Pointer)
_STRIPS = _entry(
    "depthwise_strips",
    "CorrelateStrips",
    "cuda",
    weight=Pointer,
    bias=Pointer,
    channels_last=c_int32,
)
_FILTER_RUNS = _entry(
    "depthwise_filter_runs", "SumRuns", "cuda", sums=Pointer, parts=c_int32, across=c_int32
)

#: Several waves on the largest GPUs. More blocks would only make more partial sums.
ENOUGH_BLOCKS = 8192


def _convolve(
    backend: Backend, input: Tensor, weight: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    shape = (input.size(0), weight.size(0), *window.output_size(input.shape[2:]))
    output = empty_as(input, shape)
    _correlate(backend, to_output(input, output, window), output, weight, bias)
    return output


def _input_gradient(
    backend: Backend, grad: Tensor, input: Tensor, weight: Tensor, window: Window
) -> Tensor:
    d_input = empty_as(input, input.shape)
    _correlate(backend, to_input(grad, d_input, window), d_input, weight, None)
    return d_input


def _correlate(
    backend: Backend, correlation: Any, target: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    dtype = wide(target.dtype)
    by_tap = weight.unflatten(0, (correlation.channels, -1)).permute(2, 3, 4, 5, 1, 0)
    fields = {
        "correlation": correlation,
        "weight": dense(by_tap, dtype),
        "bias": None if bias is None else dense(bias, dtype),
    }
    if backend.target == "cpu":
        tiles, _scratch, _ = tiling(correlation)
        backend.launch(_TILES, pack(_TILES.args, tiling=tiles, **fields), (target.dtype,))
        return
    width = _width(correlation, target, fields["weight"], fields["bias"])
    strips = (
        target.numel() // target.size(3) // width * blocks_for(target.size(3), _STRIP_OF[width])
    )
    args = pack(_STRIPS.args, channels_last=_is_channels_last(target), **fields)
    backend.launch(_STRIPS, args, (target.dtype, width), blocks_for(strips, _THREADS))


def _filter_gradients(
    backend: Backend, grad: Tensor, input: Tensor, window: Window
) -> tuple[Tensor, Tensor]:
    correlation, channels, outputs = to_output(input, grad, window), input.size(1), grad.size(1)
    variant: Variant = (input.dtype,)
    if backend.target == "cpu":
        tiles, _scratch, parts = tiling(correlation)
        entry, fields, grid = _FILTER_TILES, {"tiling": tiles}, 1
    else:
        together = _width(correlation, input)
        variant, groups = (input.dtype, together), outputs // together
        across = lanes_for(groups, WARP) if _is_channels_last(input) else 1
        depth, height, width = window.kernel
        blocks = blocks_for(groups, across) * depth * blocks_for(height, 3) * blocks_for(width, 3)
        runs = grad.size(0) * grad.size(2) * blocks_for(grad.size(3), _RUN) * grad.size(4)
        most = blocks_for(runs, _THREADS // across)
        parts = min(most, blocks_for(ENOUGH_BLOCKS, blocks))
        entry, fields, grid = _FILTER_RUNS, {"parts": parts, "across": across}, parts * blocks
    shape = (parts, math.prod(window.kernel) + 1, outputs // channels, channels)
    sums = input.new_empty(shape, dtype=wide(input.dtype))
    args = pack(entry.args, correlation=correlation, sums=sums, **fields)
    backend.launch(entry, args, variant, grid)
    totals = sums.sum(0).permute(2, 1, 0).flatten(0, 1)
    return totals[:, :-1].unflatten(1, (1, *window.kernel)), totals[:, -1]


def _width(correlation: Any, like: Tensor, *filters: Tensor | None) -> int:
    """`WIDTH` if that many channels are adjacent and aligned at every position, and else 1."""
    if correlation.channels % WIDTH or like.dtype is torch.float64 or not _is_channels_last(like):
        return 1
    for volume in (correlation.source, correlation.target):
        offsets = (volume.data // like.itemsize, volume.batch_stride, *volume.stride)
        if volume.copies > 1 or volume.channel_stride != 1 or any(n % WIDTH for n in offsets):
            return 1
    misaligned = (t.data_ptr() % (WIDTH * t.itemsize) for t in filters if t is not None)
    return 1 if any(misaligned) else WIDTH


def _is_channels_last(tensor: Tensor) -> bool:
    return memory_format(tensor) is torch.channels_last_3d


def _example(
    device: torch.device, shape: tuple[int, ...], copies: int, window: Window, dtype: torch.dtype
) -> dict[str, Any]:
    outputs = shape[1] * copies
    shapes = {
        "grad": (shape[0], outputs, *window.output_size(shape[2:])),
        "input": shape,
        "weight": (outputs, 1, *window.kernel),
        "bias": (outputs,),
    }
    return {name: exact_values(size, dtype, device) for name, size in shapes.items()}


def _kernel(
    name: str, native: Callable[..., Any], plain: Callable[..., Any], takes: str, *entries: Entry
) -> Kernel:
    cube = Window((3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1))
    uneven = Window((1, 2, 3), (1, 3, 2), (0, 1, 2), (1, 1, 2))

    def arguments(example: dict[str, Any], window: Window) -> tuple[Any, ...]:
        return *(example[tensor] for tensor in takes.split()), window

    def samples(device: torch.device) -> Iterator[tuple[Any, ...]]:
        for dtype in DTYPES:
            yield arguments(_example(device, (1, 2, 2, 9, 17), 1, cube, dtype), cube)
            example = _example(device, (2, 17, 1, 4, 3), 2, uneven, dtype)
            example["input"] = example["input"].contiguous(memory_format=torch.channels_last_3d)
            yield arguments(example, uneven)
            example = _example(device, (1, 2 * WIDTH, 2, 5, 3), 1, cube, dtype)
            for name in ("grad", "input"):
                example[name] = example[name].contiguous(memory_format=torch.channels_last_3d)
            yield arguments(example, cube)

    def workload(device: torch.device) -> tuple[Any, ...]:
        return arguments(_example(device, (2, 54, 8, 28, 28), 1, cube, torch.float16), cube)

    return Kernel(
        FAMILY,
        name,
        entries=entries,
        native=native,
        definition=plain,
        samples=samples,
        workload=workload,
    )


CONVOLVE = _kernel(
    "depthwise_conv3d", _convolve, definition.convolve, "input weight bias", _TILES, _STRIPS
)
INPUT_GRADIENT = _kernel(
    "depthwise_input_gradient",
    _input_gradient,
    definition.input_gradient,
    "grad input weight",
    _TILES,
    _STRIPS,
)
FILTER_GRADIENTS = _kernel(
    "depthwise_filter_gradients",
    _filter_gradients,
    definition.filter_gradients,
    "grad input",
    _FILTER_TILES,
    _FILTER_RUNS,
)
