"""Scaling, sums and norms."""

import torch
from torch import Tensor

from .._kernels import step, vectors
from ._lists import Lists, Number, checked


def multi_tensor_scale(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, scale: Number, /
) -> None:
    """``out = in * scale``. Sets the flag if an input is not finite."""
    sources, outs = checked(flag, tensor_lists, "in out")
    step.multiply(sources, outs, scale, flag)


def multi_tensor_axpby(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, a: Number, b: Number, arg_to_check: int, /
) -> None:
    """``out = a * x + b * y``. Sets the flag if x (0), y (1) or either (-1) is not finite."""
    checks = {"check_x": arg_to_check in (-1, 0), "check_y": arg_to_check in (-1, 1)}
    lists = checked(flag, tensor_lists, "x y out")
    vectors.AXPBY.apply(*lists, skip=None, overflow=flag, a=a, b=b, **checks)


def multi_tensor_l2norm(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = None, /
) -> tuple[Tensor, Tensor]:
    """The norm of all tensors, of shape [1], and the norm of each, or an empty tensor.

    Sets the flag if the sum of squares is not finite.
    """
    return multi_tensor_unscale_l2norm(chunk_size, flag, tensor_lists, 1.0, per_tensor)


#: apex's kernel stopped early once the flag was set, and left its results undefined.
multi_tensor_l2norm_mp = multi_tensor_l2norm


def multi_tensor_unscale_l2norm(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: Lists,
    inv_scale: Number,
    per_tensor: bool | None = None,
    /,
) -> tuple[Tensor, Tensor]:
    """`multi_tensor_l2norm` of ``x * inv_scale``. The tensors do not change."""
    (tensors,) = checked(flag, tensor_lists, "x")
    squares = vectors.squared_norms(tensors, inv_scale)
    total = squares.sum(0, keepdim=True)
    step.check_finite([total], flag)
    return total.sqrt_(), squares.sqrt_() if per_tensor else squares.new_empty(0)


def multi_tensor_l2norm_scale(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: Lists,
    scale: Number,
    per_tensor: bool | None = None,
    /,
) -> tuple[Tensor, Tensor]:
    """``out = in * scale``, and `multi_tensor_l2norm` of the inputs as they were."""
    sources, outs = checked(flag, tensor_lists, "in out")
    norms = multi_tensor_l2norm(chunk_size, flag, [sources], per_tensor)
    step.multiply(sources, outs, scale)
    return norms


@torch.no_grad()
def update_scale_hysteresis(
    scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
    /,
) -> Tensor:
    """Update a loss scale in place. It falls only after ``hysteresis`` overflows in a row."""
    overflowed = found_inf.reshape(()) > 0
    patience = torch.where(overflowed, hysteresis_tracker.reshape(()) - 1, hysteresis)
    streak = torch.where(overflowed, 0, growth_tracker.reshape(()) + 1)
    due = ~overflowed & (streak == growth_interval)
    grown = scale * growth_factor
    new = torch.where(due & grown.isfinite(), grown, scale)
    scale.copy_(torch.where(overflowed & (patience <= 0), scale * backoff_factor, new))
    growth_tracker.copy_(torch.where(due, 0, streak))
    hysteresis_tracker.copy_(patience)
    return scale
