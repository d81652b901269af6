"""One step of LAMB, whole or in two stages."""

from typing import Any

import torch
from torch import Tensor

from .._kernels import layerwise, step, updates, vectors
from .._kernels.updates import Step
from ._lists import Lists, Number, checked, per_tensor


def multi_tensor_lamb(chunk_size: int, flag: Tensor, tensor_lists: Lists, /, *scalars: Any) -> None:
    """LAMB. The gradients receive the updates, and the flag is set if a norm is not finite.

    The scalars are lr, beta1, beta2, eps, step, bias_correction, weight_decay, grad_averaging,
    mode, global_grad_norm, max_grad_norm and, optionally, use_nvlamb. In the form of 2019 there is
    no global_grad_norm, so the norm of this list is taken, and the trust ratio always applies.
    """
    lists = checked(flag, tensor_lists, "grads params exp_avgs exp_avg_sqs")
    if len(scalars) == 10:
        norm = vectors.squared_norms(lists[0]).sum().sqrt()
        scalars = (*scalars[:9], norm, scalars[9], True)
    step.check_finite([layerwise.lamb(lists, None, skip=None, **_arguments(*scalars))], flag)


def multi_tensor_lamb_mp(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, /, *scalars: Any
) -> None:
    """`multi_tensor_lamb` with two more arguments, and an optional list of 16-bit copies.

    They are found_inf, which apex never read, and inv_scale. Does nothing if the flag is set.
    """
    *lists, copies = checked(flag, tensor_lists, "grads params exp_avgs exp_avg_sqs copies?")
    *shared, _, inv_scale = scalars
    arguments = _arguments(*shared)
    arguments["grad_factor"] = arguments["grad_factor"] * inv_scale
    step.check_finite([layerwise.lamb(lists, copies, skip=flag, **arguments)], flag)


def _arguments(
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    count: int | Tensor,
    bias_correction: int,
    weight_decay: Number,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Number,
    max_grad_norm: Number,
    use_nvlamb: bool | None = None,
) -> dict[str, Any]:
    return {
        "lr": lr,
        "eps": float(eps),
        "trust": bool(use_nvlamb) or float(weight_decay) != 0,
        "grad_factor": layerwise.clip_factor(global_grad_norm, max_grad_norm),
        **updates.moments(
            (beta1, beta2), Step.of(count), bool(bias_correction), bool(grad_averaging)
        ),
        **updates.weight_decay(weight_decay, bool(mode)),
    }


def multi_tensor_lamb_stage1_cuda(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: Lists,
    per_tensor_decay: Tensor,
    count: int,
    beta1: Number,
    beta2: Number,
    eps: Number,
    global_grad_norm: Number,
    max_grad_norm: Number,
    /,
) -> None:
    """The moments and the updates of LAMB, after ``count`` earlier steps."""
    lists = checked(flag, tensor_lists, "grads params exp_avgs exp_avg_sqs updates")
    updates.LAMB_DIRECTION.apply(
        *lists,
        grad_factor=layerwise.clip_factor(global_grad_norm, max_grad_norm),
        decays=per_tensor("per_tensor_decay", per_tensor_decay, len(lists[0])),
        eps=float(eps),
        **updates.moments((beta1, beta2), Step.of(count + 1), True),
        **updates.weight_decay(0.0, True),
    )


def multi_tensor_lamb_stage2_cuda(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: Lists,
    param_norms: Tensor,
    update_norms: Tensor,
    lr: Number,
    weight_decay: Number | None = None,
    use_nvlamb: bool | None = None,
    /,
) -> None:
    """Apply the updates. The form of 2019 ends at ``lr``, and always applies the trust ratio."""
    params, directions = checked(flag, tensor_lists, "params updates")
    of_params = per_tensor("param_norms", param_norms, len(params))
    of_updates = per_tensor("update_norms", update_norms, len(params))
    trust = weight_decay is None or use_nvlamb or weight_decay != 0
    norms = torch.stack([of_params, of_updates], dim=1) if trust else None
    updates.LAMB_APPLY.apply(directions, params, None, lr=lr, norms=norms)
