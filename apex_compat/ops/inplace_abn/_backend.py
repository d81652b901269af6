"""The compiled ``inplace_abn._backend``, for copies of the package that keep their Python files.

Statistics and sums are at least fp32. Like the original, these functions record no graph and ignore
autocast.
"""

import torch
from torch import Tensor

from apex_compat._kernels.windows import wide

from .. import _checks, _lacking
from .._library import no_autocast
from . import _steps
from ._steps import Activation, Affine, along_channels

__all__ = [
    "Activation",
    "backward_reduce",
    "backward_test",
    "backward_train",
    "forward",
    "reduce_statistics",
    "statistics",
]
__getattr__ = _lacking.refusal(__name__, "inplace_abn._backend")


@torch.no_grad()
def statistics(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean and biased variance, and the count of its samples."""
    _steps.check(x)
    count = x.new_full((1,), x.numel() // max(x.size(1), 1), dtype=torch.int64)
    return *_steps.statistics(x), count


@torch.no_grad()
def reduce_statistics(
    means: Tensor, variances: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Pool several results of `statistics`, which are stacked on the first axis."""
    _checks.floating_beside("means", means, variances=variances)
    _checks.has_axes("means", means, "parts", "channels")
    _checks.has_shape("variances", variances, means.shape, "that of means")
    _checks.has_shape("counts", counts, (len(means), 1), "one for each row of means")
    count = counts.sum(0)
    shares = counts.to(wide(means.dtype)) / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), count


@torch.no_grad()
def forward(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
    activation_param: float,
) -> None:
    """Overwrite ``x`` with the layer's output."""
    _steps.check(x, mean=mean, var=var, weight=weight, bias=bias)
    activation = _steps.invertible(activation, activation_param)
    affine = Affine.of(x, weight, bias, eps)
    with no_autocast(x.device.type):
        _steps.overwrite(x, mean, var, affine, eps, activation, activation_param)


@torch.no_grad()
def backward_reduce(
    y_act: Tensor,
    dy_act: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
    activation_param: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """New tensors of the normalized input and of dy before the activation, then their two sums."""
    _steps.check(y_act, weight=weight, bias=bias)
    _same_shape("y_act", y_act, dy_act=dy_act)
    activation = _steps.invertible(activation, activation_param)
    affine = Affine.of(y_act, weight, bias, eps)
    with no_autocast(y_act.device.type):
        z, dz = _steps.undo_activation(y_act, dy_act, activation, activation_param)
        xhat = (z - along_channels(affine.shift, z)).div_(along_channels(affine.gain, z))
        dy = dz.clone() if dz is dy_act else dz  # backward_train overwrites it
        return xhat.to(z.dtype), dy, *_steps.sums(z, dz, affine)


@torch.no_grad()
def backward_train(
    xhat: Tensor,
    dy: Tensor,
    var: Tensor,
    count: Tensor,
    sum_dy: Tensor,
    sum_xhat_dy: Tensor,
    weight: Tensor | None,
    eps: float,
) -> None:
    """Overwrite ``dy`` with the input's gradient, where the statistics were the batch's."""
    _steps.check(xhat, var=var, sum_dy=sum_dy, sum_xhat_dy=sum_xhat_dy, weight=weight)
    _same_shape("xhat", xhat, dy=dy)
    _checks.has_shape("count", count, [1], "the number of samples in a channel")
    with no_autocast(dy.device.type):
        slope = Affine.of(xhat, weight, None, eps).slope(var, eps)
        means = torch.stack([sum_dy, sum_xhat_dy]).to(slope.dtype) / count
        _steps.input_gradient(xhat, dy, Affine.of(xhat, None, None, eps), slope, means, out=dy)


@torch.no_grad()
def backward_test(dy: Tensor, var: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """The input's gradient, where the statistics were fixed."""
    _steps.check(dy, var=var, weight=weight)
    with no_autocast(dy.device.type):
        slope = Affine.of(dy, weight, None, eps).slope(var, eps)
        return torch.mul(dy, along_channels(slope, dy), out=torch.empty_like(dy))


def _same_shape(name: str, model: Tensor, **others: Tensor) -> None:
    _checks.floating_beside(name, model, **others)
    for other, tensor in others.items():
        _checks.has_shape(other, tensor, model.shape, f"that of {name}")
