"""Targets that binary cross entropy now refuses."""

from typing import Any

import torch
from torch import Tensor

from apex_compat._legacy.cures import INCURABLE
from apex_compat._legacy.targets import Function

#: Whether ``fill_`` has dropped a fraction. Smoothed labels such as 0.9 are then lost.
_lost_a_fraction = False


def noting(fill: Function) -> Function:
    global _lost_a_fraction
    _lost_a_fraction = False

    def fill_(self: Tensor, value: Any) -> Any:
        global _lost_a_fraction
        if isinstance(value, float) and self.dtype is torch.int64 and value % 1:
            _lost_a_fraction = True
        return fill(self, value)  # your call: apex_compat only passes it on

    return fill_


def integer_target(loss: Function, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _lost_a_fraction or target.is_floating_point() or not input.is_floating_point():
        return INCURABLE
    return loss(input, target.to(input.dtype), *args, **kwargs)


def squeezed_target(
    loss: Function, input: Tensor, target: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if input.shape == target.shape or input.squeeze().shape != target.squeeze().shape:
        return INCURABLE
    weight, *rest = args or [kwargs.pop("weight", None)]
    if weight is not None:  # it was broadcast to the target's shape
        weight = weight.expand(target.shape).reshape(input.shape)
    return loss(input, target.reshape(input.shape), weight, *rest, **kwargs)
