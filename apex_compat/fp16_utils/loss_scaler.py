"""The loss scalers for hand-written loops. They are unrelated to amp's, and live on the host."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex_compat._kernels import step as kernels
from apex_compat._update.gradients import grads_of
from apex_compat._update.scale import checked_scale, new_flag
from apex_compat.fp16_utils.fp16util import to_python_float

__all__ = ["DynamicLossScaler", "LossScaler", "to_python_float"]


class _Scaler:
    cur_scale: float

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def scale_gradient(self, module: Any, grad_in: Iterable[Tensor], grad_out: Any) -> Any:
        """A backward hook that scales the gradients passing through."""
        return tuple(self.loss_scale * grad for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss * self.loss_scale).backward(retain_graph=retain_graph)


class LossScaler(_Scaler):
    """A fixed scale, which never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = checked_scale("scale", scale)

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """A fixed scale stays as it is."""


class DynamicLossScaler(_Scaler):
    """Falls on overflow, though not below 1, and rises after ``scale_window`` clean steps."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        self.cur_scale = checked_scale("init_scale", init_scale)
        self.cur_iter = 0
        self.last_overflow_iter = -1
        self.scale_factor = scale_factor
        self.scale_window = scale_window

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        grads = grads_of(params)
        if not grads:
            return False
        overflow = new_flag(grads[0].device)
        kernels.check_finite(grads, overflow)
        return bool(overflow.item())

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
            self.last_overflow_iter = self.cur_iter
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1


# Early FP16_Optimizer checkpoints hold one of these, which are plain data.
torch.serialization.add_safe_globals([LossScaler, DynamicLossScaler])
