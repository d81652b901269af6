"""Targets that binary cross entropy now refuses."""

import contextlib
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from apex_compat._legacy.cures import INCURABLE, _torch_private
from apex_compat._legacy.cures.tensors import is_integer
from apex_compat._legacy.targets import Function


class _Labels:
    """What ``fill_`` has done to integer tensors. One that was given 0.9 holds 0."""

    def __init__(self) -> None:
        self.lost_a_fraction = False
        #: By a tensor's storage: its version after it was last filled with a whole number.
        self.whole_at: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def are_whole(self, target: Tensor) -> bool:
        """Whether nothing but such a fill has edited the target."""
        edits = _torch_private.version(target)
        return not self.lost_a_fraction and edits in (
            0,
            self.whole_at.get(target.untyped_storage()),
        )


_labels = _Labels()


def noting(fill: Function) -> Function:
    """Wrap ``Tensor.fill_``."""
    global _labels
    _labels = _Labels()

    def fill_(self: Tensor, value: Any) -> Any:
        result = fill(self, value)  # your call: apex_compat only passes it on
        if type(self) is Tensor and self.dtype is torch.int64 and not is_compiling():
            if not is_integer(value) and (isinstance(value, Tensor) or value % 1):
                _labels.lost_a_fraction = True
            else:
                with contextlib.suppress(RuntimeError):  # it belongs to vmap
                    _labels.whole_at[self.untyped_storage()] = _torch_private.version(self)
        return result

    return fill_


def integer_target(loss: Function, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if target.is_floating_point() or not (input.is_floating_point() and _labels.are_whole(target)):
        return INCURABLE
    return loss(input, target.to(input.dtype), *args, **kwargs)


def squeezed_target(
    loss: Function, input: Tensor, target: Tensor, *args: Any, **kwargs: Any
) -> Any:
    shapes = input.squeeze().shape, target.squeeze().shape
    same_order = shapes[0] == shapes[1] or 1 in map(len, shapes)
    if input.shape == target.shape or input.numel() != target.numel() or not same_order:
        return INCURABLE
    weight, *rest = args or [kwargs.pop("weight", None)]
    if weight is not None:  # it was broadcast to the target's shape
        weight = weight.expand(target.shape).reshape(input.shape)
    return loss(input, target.reshape(input.shape), weight, *rest, **kwargs)
