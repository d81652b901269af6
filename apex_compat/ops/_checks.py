"""Checks of arguments. All but one read only shapes, so they serve real and fake tensors alike."""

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
    floating_beside("input", input, **others)


def floating_beside(first_name: str, first: Tensor, /, **others: Tensor | None) -> None:
    """All the tensors are floating, and on the device of the first."""
    for name, tensor in {first_name: first, **others}.items():
        if tensor is None:
            continue
        if tensor.dtype not in DTYPES:
            raise ArgumentError(
                f"{name} is {tensor.dtype}, but must be float16, bfloat16, float32 or float64."
            )
        if tensor.device != first.device:
            raise ArgumentError(
                f"{name} is on {tensor.device}, but must be on {first.device}, where {first_name} "
                "is. Move it with .to()."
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


def has_groups(input: Tensor, weight: Tensor, groups: int) -> None:
    """The operator takes the number of weight groups from the weight, so a wrong one would pass."""
    has_axes("input", input, "batch", "channels", "height", "width")
    divides("groups", groups, "input's channels", input.size(1))
    shape = (*weight.shape[:1], input.size(1) // groups, *weight.shape[2:])
    meaning = "the input's" if groups == 1 else f"the input's, divided by groups ({groups})"
    has_shape("weight", weight, shape, f"its in_channels are {meaning}")


def can_hold(name: str, result: Tensor, shape: Sequence[int], meaning: str) -> None:
    """A tensor that the caller allocated can take a result of this shape."""
    has_shape(name, result, shape, meaning)
    if result.numel() and any(n > 1 and not result.stride(i) for i, n in enumerate(shape)):
        raise ArgumentError(
            f"{name} is an expanded tensor, with strides {list(result.stride())}, so it cannot be "
            "written to. Pass a clone of it."
        )


def names_an_image(rois: Tensor, images: int) -> None:
    """Reads the first column of ``rois`` on the host."""
    strays = rois[:, 0][~((rois[:, 0] >= 0) & (rois[:, 0] < images))]
    if len(strays):
        raise ArgumentError(
            f"rois names image {strays[0].item():g} in its first column, but that must be "
            f"from 0 to {images - 1}, since input has {images} images."
        )


def named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    """The numbers that end a call of an extension, by name."""
    if len(values) != len(names):
        raise TypeError(
            f"{len(values)} numbers follow the tensors, but {len(names)} must: {', '.join(names)}."
        )
    return dict(zip(names, values, strict=True))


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
