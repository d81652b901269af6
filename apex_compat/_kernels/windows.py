"""The geometry, dtypes and memory formats that the convolutions share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
VARIANTS = [(dtype,) for dtype in DTYPES]
WARP = 32


class Window(NamedTuple):
    """How a filter moves over its input. Each field has one number per spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def span(self) -> tuple[int, ...]:
        """The distance from the first tap to the last."""
        return tuple((k - 1) * d for k, d in zip(self.kernel, self.dilation, strict=True))

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        axes = zip(size, self.padding, self.span, self.stride, strict=True)
        return tuple(
            (n + 2 * padding - span - 1) // stride + 1 for n, padding, span, stride in axes
        )


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on a stored one is done in."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def must_repeat() -> bool:
    """Whether the user asked for the same bits in each run. Old scripts say so through cuDNN."""
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def channels_last(dims: int) -> torch.memory_format:
    return torch.channels_last if dims == 4 else torch.channels_last_3d


def memory_format(tensor: Tensor) -> torch.memory_format:
    """The format of results that follow a tensor, which may itself have gaps."""
    is_map = tensor.dim() in (4, 5)
    if is_map and tensor.stride(1) == 1 and tensor.size(1) > 1 and not tensor.is_contiguous():
        return channels_last(tensor.dim())
    return torch.contiguous_format


def empty_as(model: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor with the dtype, device and memory format of ``model``."""
    layout = memory_format(model)
    return torch.empty(shape, dtype=model.dtype, device=model.device, memory_format=layout)


def stored_as(model: Tensor, values: Tensor) -> Tensor:
    """``values`` with the dtype and memory format of ``model``."""
    if values.dtype is model.dtype and values.is_contiguous(memory_format=memory_format(model)):
        return values
    return empty_as(model, values.shape).copy_(values)


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor of a dtype, in at most one pass."""
    if tensor.dtype is dtype:
        return tensor.contiguous()
    return tensor.to(dtype, memory_format=torch.contiguous_format)


def blocks_for(count: int, per_block: int) -> int:
    return -(-count // per_block)


def lanes_for(count: int, most: int) -> int:
    """The smallest power of two that covers ``count``, or ``most``."""
    return min(1 << (count - 1).bit_length(), most)


def exact_values(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Irregular eighths from -1 to 1, for checking kernels. Neither 16 bits nor TF32 round them."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    eighths = torch.randint(-8, 9, tuple(shape), generator=generator, device="cpu")
    return eighths.to(device, dtype) / 8
