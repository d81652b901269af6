"""apex's ``fused_adam_cuda`` extension: the Adam rule of 2019, on any device."""

from typing import Any

from torch import Tensor

from ._kernels import updates
from .amp_C._lists import Lists, Number, checked

__all__ = ["adam", "adam_mt"]


def adam(p: Tensor, p_copy: Tensor, m: Tensor, v: Tensor, g: Tensor, /, *scalars: Any) -> None:
    """Update one tensor, and round it into ``p_copy`` unless that is empty.

    The scalars are lr, beta1, beta2, eps, scale, step, eps_mode, bias_correction and weight_decay.
    The gradient is divided by ``scale``, and an ``eps_mode`` of 0 puts eps inside the square root.
    """
    _update(None, [[p], [m], [v], [g], *([[p_copy]] if p_copy.numel() else [])], *scalars)


def adam_mt(chunk_size: int, flag: Tensor, tensor_lists: Lists, /, *scalars: Any) -> None:
    """`adam` for the lists p, m, v, g and, optionally, p_copy."""
    _update(flag, tensor_lists, *scalars)


def _update(
    flag: Tensor | None,
    lists: Lists,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    scale: Number,
    count: int | Tensor,
    eps_mode: int,
    bias_correction: int,
    weight_decay: Number,
) -> None:
    params, m, v, grads, copies = checked(flag, lists, "p m v g p_copy?")
    updates.ADAM.apply(
        *(grads, params, m, v, copies, None),
        lr=lr,
        grad_factor=1.0 / scale,
        **updates.moments((beta1, beta2), updates.Step.of(count), bool(bias_correction)),
        **updates.weight_decay(weight_decay, True),
        **updates.adam_form(float(eps), True, eps_mode == 0),
    )
