"""The three sampling kernels, and how each is launched."""

from collections.abc import Iterator
from ctypes import c_int32, c_int64
from typing import Any

import torch
from torch import Tensor

from ..runtime import Backend, Entry, Family, Kernel, Pointer, pack, struct
from ..runtime.cuda import CudaBackend
from ..runtime.devices import backend_for
from ..windows import DTYPES, VARIANTS, WARP, Window, blocks_for, exact_values, lanes_for, wide
from . import definition
from .definition import Samples

FAMILY = Family("deform")

#: ``kThreads`` in cuda/deform.cu.
_THREADS = 128

_SAMPLES = struct(
    "Samples",
    **dict.fromkeys(["image", "offset", "mask"], Pointer),
    first=c_int64,
    **dict.fromkeys(["pixels", "groups", "channels", "slice"], c_int32),
    **dict.fromkeys(["size", "output_size", *Window._fields], c_int32 * 2),
)


def _entry(function: str, args: str, pointers: str, numbers: str = "team", **options: Any) -> Entry:
    fields = dict.fromkeys(pointers.split(), Pointer) | dict.fromkeys(numbers.split(), c_int32)
    layout = struct(args, samples=_SAMPLES, **fields)
    return Entry(function, layout, threads=_THREADS, **{"variants": VARIANTS, **options})


_SAMPLE = _entry("deform_sample", "SampleArgs", "columns")
_DIFFERENTIATE = _entry("deform_differentiate", "DifferentiateArgs", "columns d_offset d_mask")
_SCATTER = _entry("deform_scatter", "ScatterArgs", "columns d_image")
_KEYS = _entry("deform_keys", "KeyArgs", "keys", "", variants=VARIANTS[2:], only="cuda")
_GATHER = _entry(
    "deform_gather", "GatherArgs", "columns d_image order starts", "images team", only="cuda"
)


def column_dtype(image: Tensor) -> torch.dtype:
    """16 bits for the CUDA kernels and the tensor cores. Elsewhere fp32 products are faster."""
    on_cuda = image.is_cuda or isinstance(backend_for(image.device), CudaBackend)
    return image.dtype if on_cuda else wide(image.dtype)


def _packed(samples: Samples) -> Any:
    _, height, width, groups, channels = samples.image.shape
    return _SAMPLES(
        *(None if tensor is None else tensor.data_ptr() for tensor in samples[:3]),
        samples.first,
        samples.offset.size(0),
        groups,
        channels,
        samples.width,
        (height, width),
        samples.output_size,
        *samples.window,
    )


def _launch(backend: Backend, entry: Entry, samples: Samples, pixels: int, **fields: Any) -> None:
    """On CUDA, each group of each of ``pixels`` gets a team of threads."""
    image = samples.image
    groups, channels = image.shape[3:]
    if entry is _SCATTER:
        shares = max(min(channels, 8), channels // 8)  # eight floats fill a sector of L2
    else:
        per_pack = 16 // image.element_size()
        shares = channels if samples.width % per_pack else channels // per_pack
    team = lanes_for(shares, WARP)
    args = pack(entry.args, samples=_packed(samples), team=team, **fields)
    backend.launch(entry, args, (image.dtype,), blocks_for(pixels * groups * team, _THREADS))


def _sample(backend: Backend, samples: Samples, columns: Tensor) -> None:
    _launch(backend, _SAMPLE, samples, len(columns), columns=columns)


def _differentiate(
    backend: Backend, samples: Samples, columns: Tensor, d_offset: Tensor, d_mask: Tensor | None
) -> None:
    tensors = {"columns": columns, "d_offset": d_offset, "d_mask": d_mask}
    _launch(backend, _DIFFERENTIATE, samples, len(columns), **tensors)


def _scatter(
    backend: Backend, samples: Samples, columns: Tensor, d_image: Tensor, in_order: bool
) -> None:
    if in_order and backend.target == "cuda":
        _gather(backend, samples, columns, d_image)
    else:
        _launch(backend, _SCATTER, samples, len(columns), columns=columns, d_image=d_image)


def _gather(backend: Backend, samples: Samples, columns: Tensor, d_image: Tensor) -> None:
    """Sort the samples by the cell they fall in, so that each pixel can sum its own."""
    area = samples.output_size[0] * samples.output_size[1]
    last = samples.first + len(samples.offset) - 1
    d_image = d_image[samples.first // area : last // area + 1]
    images, height, width, groups, _ = d_image.shape

    keys = d_image.new_empty(samples.offset.numel() // 2, dtype=torch.int64)
    args = pack(_KEYS.args, samples=_packed(samples), keys=keys)
    backend.launch(_KEYS, args, (d_image.dtype,), blocks_for(len(columns) * groups, _THREADS))
    keys, order = keys.sort(stable=True)
    cells = torch.arange(images * groups * (height + 1) * (width + 1) + 1, device=keys.device)
    starts = torch.searchsorted(keys, cells, out_int32=True)

    tensors = {"columns": columns, "d_image": d_image, "order": order, "starts": starts}
    _launch(backend, _GATHER, samples, images * height * width, images=images, **tensors)


def _example(
    device: torch.device,
    shape: tuple[int, ...],
    groups: int,
    dtype: torch.dtype,
    weight_groups: int = 1,
) -> tuple[Samples, Tensor]:
    """Most of the samples of a 3x2 filter, and values for their columns.

    Those with weight groups have no mask.
    """
    window = Window((3, 2), (1, 2), (1, 0), (1, 2))
    taps = (shape[0], 6 * groups, *window.output_size(shape[2:]))
    image, mask = exact_values(shape, dtype, device), exact_values(taps, dtype, device)
    offset = exact_values((taps[0], 2 * taps[1], *taps[2:]), dtype, device) * 3
    samples = Samples.of(image, offset, mask if weight_groups == 1 else None, window, weight_groups)
    samples = samples.part(slice(1, None))
    return samples, exact_values((len(samples.offset), 6 * shape[1]), column_dtype(image), device)


def _kernel(native: Any, plain: Any, entries: list[Entry], more_arguments: Any) -> Kernel:
    def samples(device: torch.device) -> Iterator[tuple[Any, ...]]:
        for index, dtype in enumerate(DTYPES):
            # Whole packs of channels and odd ones. Each dtype has one of them summed in order.
            for shape, groups in (((2, 16, 3, 4), 1), ((2, 6, 2, 5), 2)):
                example = _example(device, shape, groups, dtype)
                yield (*example, *more_arguments(example[0], (index + groups) % 2 == 0))
            example = _example(device, (1, 16 if index < 2 else 6, 2, 4), 1, dtype, weight_groups=2)
            yield (*example, *more_arguments(example[0], index % 2 == 0))

    def workload(device: torch.device) -> tuple[Any, ...]:
        example = _example(device, (2, 64, 32, 64), 1, torch.float16)
        return *example, *more_arguments(example[0], False)

    return Kernel(
        FAMILY,
        entries[0].function,
        entries=entries,
        native=native,
        definition=plain,
        samples=samples,
        workload=workload,
    )


def _zero_gradients(samples: Samples, in_order: bool) -> tuple[Tensor | None, ...]:
    return tuple(None if t is None else torch.zeros_like(t) for t in (samples.offset, samples.mask))


SAMPLE = _kernel(_sample, definition.sample, [_SAMPLE], lambda samples, _: ())
DIFFERENTIATE = _kernel(_differentiate, definition.differentiate, [_DIFFERENTIATE], _zero_gradients)
SCATTER = _kernel(
    _scatter,
    definition.scatter,
    [_SCATTER, _KEYS, _GATHER],
    lambda samples, in_order: (samples.offset.new_ones(samples.image.shape), in_order),
)
