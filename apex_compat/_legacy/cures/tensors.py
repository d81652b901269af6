"""Arithmetic and in-place edits that torch now refuses."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from apex_compat._legacy import callers
from apex_compat._legacy.cures import INCURABLE
from apex_compat._legacy.targets import Function
from apex_compat.masks import as_mask

_made_byte_masks = False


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
    """Comparisons gave uint8, and so did this. A bool result would saturate in a sum of masks."""
    global _made_byte_masks
    if mask.dtype is not torch.bool or isinstance(number, bool) or not isinstance(number, Real):
        return INCURABLE
    _made_byte_masks = True
    return subtract(mask.byte(), truncated(number) if float(number).is_integer() else number)


def guarding(invert: Function) -> Function:
    """Wrap ``~``, which would turn a mask from `subtract_mask` into one that is all nonzero."""
    global _made_byte_masks
    _made_byte_masks = False

    def __invert__(self: Tensor) -> Any:
        if _made_byte_masks and self.dtype is torch.uint8 and callers.is_users(callers.caller()):
            raise RuntimeError(
                "apex_compat: this script subtracts masks, as under torch 1.1, where ~ on uint8 "
                "was a logical not. It is bitwise now. Pass --as-torch 1.1 to `apex-compat run`."
            )
        return invert(self)  # your call: apex_compat only passes it on

    return __invert__


def byte_mask(method: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    mask, *rest = args or [kwargs.pop("mask", None)]
    if getattr(mask, "dtype", None) is not torch.uint8:
        return INCURABLE
    return method(tensor, as_mask(mask), *rest, **kwargs)


def clamp_integers(clamp: Function, tensor: Tensor, *bounds: Any, **named: Any) -> Any:
    if all(truncated(bound) is bound for bound in (*bounds, *named.values())):
        return INCURABLE
    return clamp(tensor, *map(truncated, bounds), **{k: truncated(v) for k, v in named.items()})


def divide_integers(divide: Function, tensor: Tensor, other: Any, **options: Any) -> Any:
    if options or not (is_integer(tensor) and is_integer(other)):
        return INCURABLE
    return tensor.div_(other, rounding_mode="trunc")


def edit_view(edit: Function, view: Tensor, *args: Any, **kwargs: Any) -> Any:
    """After such an edit, backward refused the parameter. So scripts only wanted its values."""
    if not torch.is_grad_enabled():
        return INCURABLE
    with torch.no_grad():
        return edit(view, *args, **kwargs)
