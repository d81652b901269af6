"""In-place activated batch norm as functions, on one rank or over several."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex_compat.parallel._shared_statistics import gather_statistics

from .. import _checks, _lacking
from .._library import no_autocast
from .._torch_private import is_view
from . import _steps
from ._steps import Activation, Affine

__all__ = ["inplace_abn", "inplace_abn_sync"]
__getattr__ = _lacking.refusal(__name__, "inplace_abn.functions")


def inplace_abn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
) -> Tensor:
    """Overwrite ``x`` with ``activation(normalized x * (|weight| + eps) + bias)``, and return it.

    Backward needs that result, so it must not be edited in place.

    Args:
        activation: "leaky_relu", "elu" or "identity".
        activation_param: the negative slope, or ELU's alpha.
    """
    options = _Options(
        training, eps, _steps.invertible(activation, activation_param), activation_param
    )
    return _normalize(x, weight, bias, running_mean, running_var, momentum, options)


def inplace_abn_sync(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """`inplace_abn` with the statistics of every rank in ``group``. None means all ranks.

    The batches may differ in size, and some may be empty.
    """
    invertible = _steps.invertible(activation, activation_param)
    shared = training and _has_peers(group)
    options = _Options(training, eps, invertible, activation_param, shared, group)
    return _normalize(x, weight, bias, running_mean, running_var, momentum, options)


def _has_peers(group: dist.ProcessGroup | None) -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size(group) > 1
    warnings.warn(
        "apex_compat: InPlaceABNSync has no process group, so it uses this process's batch alone. "
        "To share statistics, call torch.distributed.init_process_group first.",
        stacklevel=3,
    )
    return False


class _Options(NamedTuple):
    training: bool
    eps: float
    activation: Activation
    param: float
    shared: bool = False
    group: dist.ProcessGroup | None = None


def _normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    options: _Options,
) -> Tensor:
    _steps.check(x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    _check_input(x, options)
    with no_autocast(x.device.type):
        if not options.training:
            if running_mean is None or running_var is None:
                raise _checks.ArgumentError(
                    "running_mean and running_var must be tensors unless training is true."
                )
            return _InPlace.apply(x, weight, bias, running_mean, running_var, None, options)
        if options.shared:
            mean, var, count = gather_statistics(x, options.group)
        else:
            mean, var = _steps.statistics(x.detach())
            count = torch.full_like(mean, x.numel() // max(x.size(1), 1))
        output = _InPlace.apply(x, weight, bias, mean, var, count, options)
        for running, value in ((running_mean, mean), (running_var, var * (count / (count - 1)))):
            if running is not None:
                updated = running.detach().to(value.dtype).lerp(value, momentum)
                running.detach().copy_(torch.where(count > 1, updated, running.detach()))
        return output


def _check_input(x: Tensor, options: _Options) -> None:
    _checks.can_hold("x", x, x.shape, "its own")
    if x.requires_grad and x.is_leaf and torch.is_grad_enabled():
        raise _checks.ArgumentError(
            "x is a leaf tensor that requires a gradient, and this layer overwrites its input. "
            "Pass x.clone()."
        )
    if options.training and not options.shared and x.numel() == x.size(1):
        raise _checks.ArgumentError(
            f"x has shape {list(x.shape)}, but training needs more than one sample in each "
            "channel. Use a larger batch, or drop the last one of each epoch."
        )
    if x.requires_grad and torch.is_grad_enabled() and is_view(x):
        # Autograd forbids edits of some views, but would tell a Function only after its write.
        x[:0].zero_()


class _InPlace(torch.autograd.Function):
    """The gradients of the weight and the bias are this rank's, for a DDP wrapper to average."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        var: Tensor,
        count: Tensor | None,
        options: _Options,
    ) -> Tensor:
        affine = Affine.of(x, weight, bias, options.eps)
        slope = affine.slope(var, options.eps)
        _steps.overwrite(x, mean, var, affine, options.eps, options.activation, options.param)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x, weight, bias, slope, count)
        ctx.options = options
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, weight, bias, slope, count = _saved(ctx)
        options, wanted = ctx.options, ctx.needs_input_grad
        with no_autocast(y.device.type):
            affine = Affine.of(y, weight, bias, options.eps)
            z, dz = _steps.undo_activation(y, grad, options.activation, options.param)
            is_local = wanted[0] and options.training and not options.shared
            d_x, of_dz, of_product = _steps.local_gradients(
                z, dz, affine, slope if is_local else None
            )
            if wanted[0] and not is_local:
                out = torch.empty_like(dz) if dz is grad else dz
                if options.shared:
                    totals = torch.stack([of_dz, of_product])
                    dist.all_reduce(totals, group=options.group)
                    d_x = _steps.input_gradient(z, dz, affine, slope, totals / count, out)
                else:
                    d_x = torch.mul(dz, _steps.along_channels(slope, dz), out=out)
        d_weight = torch.where(weight < 0, -of_product, of_product) if wanted[1] else None
        return d_x, d_weight, of_dz if wanted[2] else None, None, None, None, None


def _saved(ctx: Any) -> Any:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(
            "The output or a parameter of an InPlaceABN was modified by an inplace operation, and "
            "backward needs both. After the layer, write `y = y + residual` for `y += residual`, "
            "use activations with inplace=False, and give a second in-place layer y.clone()."
        ) from error
