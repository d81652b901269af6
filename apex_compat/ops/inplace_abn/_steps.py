"""The arithmetic of in-place activated batch norm, on tensors of shape [batch, channels, ...].

    z = (x - mean) / sqrt(var + eps) * gain + shift,    gain = |weight| + eps
    y = activation(z)

Backward gets z back from y, and the normalized input as (z - shift) / gain, which is why the gain
is kept from zero. Per-channel values and all sums are at least fp32.
"""

import enum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from apex_compat._kernels.windows import dense, stored_as, wide

from .. import _checks


class Activation(enum.Enum):
    """The activations that can be inverted."""

    LeakyReLU = "leaky_relu"
    ELU = "elu"
    Identity = "identity"


class Affine(NamedTuple):
    """The gain and the shift of each channel."""

    gain: Tensor
    shift: Tensor

    @classmethod
    def of(cls, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> "Affine":
        zeros = x.new_zeros(x.size(1), dtype=wide(x.dtype))
        gain = zeros + 1 if weight is None else weight.to(zeros.dtype).abs() + eps
        return cls(gain, zeros if bias is None else dense(bias, zeros.dtype))

    def slope(self, var: Tensor, eps: float) -> Tensor:
        """dz/dx at fixed statistics."""
        return self.gain * (var.to(self.gain.dtype) + eps).rsqrt()


def check(x: Tensor, **per_channel: Tensor | None) -> None:
    _checks.floating_beside("x", x, **per_channel)
    if x.dim() < 2:
        raise _checks.ArgumentError(
            f"x has shape {list(x.shape)}, but must have at least 2 dimensions: [batch, channels]."
        )
    for name, tensor in per_channel.items():
        _checks.has_shape(name, tensor, [x.size(1)], "one value for each channel of x")


def invertible(activation: Activation | str, param: float) -> Activation:
    """The activation of this name, which must be one that backward can undo."""
    try:
        found = Activation("identity" if activation == "none" else activation)  # 0.1's name for it
    except ValueError:
        raise _checks.ArgumentError(
            f"activation is {activation!r}, but must be 'leaky_relu', 'elu' or 'identity', which "
            "backward can invert. For 'relu', use ABN."
        ) from None
    if found is not Activation.Identity and not param > 0:
        raise _checks.ArgumentError(
            f"activation_param is {param}, but must be above 0, or backward cannot invert "
            f"{found.value}. Use ABN for this value."
        )
    return found


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel. Without samples, zeros."""
    mean, var = x.new_zeros((2, x.size(1)), dtype=wide(x.dtype))
    if x.numel() == 0:
        return mean, var
    # The running statistics passed here only select the dtype of the result.
    return torch.batch_norm_update_stats(stored_as(x, x), mean, var, 0.0)


def overwrite(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    affine: Affine,
    eps: float,
    activation: Activation,
    param: float,
) -> None:
    """Replace x by y."""
    mean, var = (dense(values, affine.gain.dtype) for values in (mean, var))
    z = F.batch_norm(x, mean, var, *affine, training=False, eps=eps)
    if activation is Activation.LeakyReLU:
        F.leaky_relu_(z, param)
    elif activation is Activation.ELU:
        F.elu_(z, param)
    x.copy_(z)


def undo_activation(
    y: Tensor, grad: Tensor, activation: Activation, param: float
) -> tuple[Tensor, Tensor]:
    """z and its gradient, dense and in the dtype of y. They may be the arguments themselves."""
    y, grad = stored_as(y, y), stored_as(y, grad)
    if activation is Activation.Identity:
        return y, grad
    if activation is Activation.LeakyReLU:
        return F.leaky_relu(y, 1 / param), torch.ops.aten.leaky_relu_backward(grad, y, param, True)
    # A saturated ELU has lost its input. The logarithm must stay finite, for 0 * inf is NaN.
    least = torch.finfo(y.dtype).eps / 2 - 1
    below = y.to(wide(y.dtype), copy=True).div_(param).clamp_(least, 0).log1p_().to(y.dtype)
    return torch.where(y > 0, y, below), torch.ops.aten.elu_backward(grad, param, 1, 1, True, y)


def sums(z: Tensor, dz: Tensor, affine: Affine) -> tuple[Tensor, Tensor]:
    """Each channel's sum of dz, and of dz times the normalized input."""
    return local_gradients(z, dz, affine, None)[1:]


def local_gradients(
    z: Tensor, dz: Tensor, affine: Affine, slope: Tensor | None
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Given a ``slope``, the input's gradient through this batch's statistics. Then `sums`.

    These are the gradients of a batch norm of z, whose mean is the shift and whose deviation is the
    gain, so torch's fused kernel gives them.
    """
    if z.numel() == 0:
        return torch.empty_like(z), torch.zeros_like(affine.gain), torch.zeros_like(affine.gain)
    weight = affine.gain if slope is None else affine.gain * slope
    d_x, of_product, of_dz = torch.ops.aten.native_batch_norm_backward(
        dz, z, weight, None, None, affine.shift, 1 / affine.gain,
        True, 0.0, [slope is not None, True, True],
    )  # fmt: skip
    return d_x, of_dz, of_product


def input_gradient(
    z: Tensor, dz: Tensor, affine: Affine, slope: Tensor, means: Tensor, out: Tensor
) -> Tensor:
    """The gradient through the batch's statistics. ``means`` stacks `sums`, divided by the count.

    dx = slope * (dz - means[0] - normalized * means[1]), which is rounded once, into ``out``.
    """
    of_z = -slope * means[1] / affine.gain
    constant = -slope * means[0] - of_z * affine.shift
    rest = z.to(slope.dtype, copy=True)
    torch.addcmul(along_channels(constant, z), rest, along_channels(of_z, z), out=rest)
    return torch.addcmul(rest, dz, along_channels(slope, z), out=out)
