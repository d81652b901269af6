"""Checks of arguments. They read only shapes, so they serve real and fake tensors alike."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from apex_compat._kernels.windows import DTYPES, Window

#: One number for all spatial axes, or one for each.
Size = int | Sequence[int]

#: The kernels keep positions along one axis in 32 bits, with room to add an offset.
_LONGEST_AXIS = 2**29


class ArgumentError(ValueError, RuntimeError, AssertionError):
    """A wrong argument. The original extensions raised the last two, so old handlers catch it."""


def per_axis(name: str, size: Any, axes: int) -> tuple[int, ...]:
    """A `Size` as a tuple. As in torch, a sequence of one number stands for that number."""
    values = tuple(size) if isinstance(size, Iterable) else (size,)
    if len(values) not in (1, axes) or not all(hasattr(value, "__index__") for value in values):
        raise ArgumentError(f"{name} is {size!r}. Give one integer, or {axes}.")
    return tuple(operator.index(value) for value in values) * (axes // len(values))


def at_least(least: int, **numbers: Size) -> None:
    for name, value in numbers.items():
        if any(number < least for number in (value if isinstance(value, Sequence) else [value])):
            raise ArgumentError(f"{name} is {value}, but must be at least {least}.")


def divides(divisor_name: str, divisor: int, name: str, value: int) -> None:
    if divisor < 1 or value % divisor:
        raise ArgumentError(f"{name} ({value}) must be a multiple of {divisor_name} ({divisor}).")


def floating_on_one_device(input: Tensor, **others: Tensor | None) -> None:
    for name, tensor in {"input": input, **others}.items():
        if tensor is None:
            continue
        if tensor.dtype not in DTYPES:
            raise ArgumentError(
                f"{name} is {tensor.dtype}, but must be float16, bfloat16, float32 or float64."
            )
        if tensor.device != input.device:
            raise ArgumentError(
                f"{name} is on {tensor.device}, but must be on {input.device}, where input is. "
                "Move it with .to()."
            )


def no_tangents(tensors: Sequence[Tensor | None]) -> None:
    """torch would let a registered operator drop a forward-mode derivative without a word."""
    if torch.compiler.is_compiling():
        return
    if any(isinstance(t, Tensor) and unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError(
            "apex_compat's convolutions have no forward-mode derivative. "
            "Use torch.autograd.functional.jvp, which works through backward."
        )


def has_axes(name: str, tensor: Tensor, *axes: str) -> None:
    """The tensor has these axes, and only a batch may be empty."""
    if tensor.dim() != len(axes):
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}, but must have {len(axes)} dimensions: "
            f"[{', '.join(axes)}]."
        )
    for axis, size in zip(axes, tensor.shape, strict=True):
        if axis != "batch" and size == 0:
            raise ArgumentError(
                f"{name} has shape {list(tensor.shape)}, but its {axis} must be at least 1."
            )


def has_shape(name: str, tensor: Tensor | None, shape: Sequence[int], meaning: str) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}, but must have shape {list(shape)}: {meaning}."
        )


def has_kernel_size(weight: Tensor, kernel_size: Sequence[int]) -> None:
    has_shape("weight", weight, (*weight.shape[:2], *kernel_size), "it ends in the kernel size")


def window_for(
    input: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Window:
    """The geometry of a convolution, which must have an output."""
    window = Window(tuple(weight.shape[2:]), tuple(stride), tuple(padding), tuple(dilation))
    size = input.shape[2:]
    for name, values, least in zip(Window._fields, window, (1, 1, 0, 1), strict=True):
        if len(values) != len(size) or not all(least <= n < _LONGEST_AXIS for n in values):
            raise ArgumentError(
                f"{name} is {list(values)}, but must be {len(size)} integers, "
                f"each at least {least} and below {_LONGEST_AXIS}."
            )
    padded = [n + 2 * pad for n, pad in zip(size, window.padding, strict=True)]
    if not all(span < n < _LONGEST_AXIS for span, n in zip(window.span, padded, strict=True)):
        raise ArgumentError(
            f"input has size {padded} after padding, but must be at least the dilated kernel's "
            f"{[span + 1 for span in window.span]}, and below {_LONGEST_AXIS} on each axis."
        )
    return window


def layer_is_valid(layer: Any, groups: str, divided: Sequence[str]) -> None:
    """A layer's sizes are in range, and its attribute ``groups`` divides those in ``divided``."""
    for name in ("in_channels", "out_channels", "kernel_size", "stride", "dilation", groups):
        at_least(1, **{name: getattr(layer, name)})
    at_least(0, padding=layer.padding)
    for name in divided:
        divides(groups, getattr(layer, groups), name, getattr(layer, name))
