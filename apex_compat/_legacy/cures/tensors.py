"""Arithmetic and in-place edits that torch now refuses."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from apex_compat._legacy.cures import INCURABLE
from apex_compat._legacy.targets import Function


def is_integer(value: object) -> bool:
    """Whether it is an integer, or a tensor of them."""
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, Integral)


def truncated(value: Any) -> Any:
    """A float or a 0-dim float tensor as an integer, which is how integer tensors took them."""
    is_scalar = value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, Real)
    return int(value) if is_scalar and not is_integer(value) else value


def subtract_mask(subtract: Function, mask: Tensor, number: Any) -> Any:
    """Comparisons gave uint8. The complement of one is a mask too, and so is bool now."""
    if mask.dtype is not torch.bool or isinstance(number, bool) or not isinstance(number, Real):
        return INCURABLE
    return ~mask if is_integer(number) and number == 1 else subtract(mask.byte(), number)


def clamp_integers(clamp: Function, tensor: Tensor, *bounds: Any, **named: Any) -> Any:
    if all(truncated(bound) is bound for bound in (*bounds, *named.values())):
        return INCURABLE
    return clamp(tensor, *map(truncated, bounds), **{k: truncated(v) for k, v in named.items()})


def divide_integers(divide: Function, tensor: Tensor, other: Any, **options: Any) -> Any:
    if options or not (is_integer(tensor) and is_integer(other)):
        return INCURABLE
    return tensor.div_(other, rounding_mode="trunc")


def edit_view(edit: Function, view: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The edit used to make the parameter a non-leaf, so scripts only ever wanted its values."""
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if not torch.is_grad_enabled() or any(_needs_gradient(each, view) for each in operands):
        return INCURABLE
    with torch.no_grad():
        return edit(view, *args, **kwargs)


def _needs_gradient(operand: Tensor, view: Tensor) -> bool:
    """``view[i] += x`` ends by writing a view of the same parameter, which does not count."""
    memory = operand.untyped_storage().data_ptr()
    return operand.requires_grad and memory != view.untyped_storage().data_ptr()
