"""One step of SGD, Adam, Adagrad or NovoGrad."""

from typing import Any

from torch import Tensor

from .._kernels import layerwise, step, updates
from .._kernels.updates import Step
from ._lists import Lists, Number, checked, per_tensor


def multi_tensor_sgd(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: Lists,
    weight_decay: Number,
    momentum: Number,
    dampening: Number,
    lr: Number,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: Number,
    /,
) -> None:
    """SGD on gradients that are multiplied by ``scale``. Does nothing if the flag is set."""
    updates.SGD.apply(
        *checked(flag, tensor_lists, "grads params buffers copies?"),
        skip=flag,
        overflow=None,
        grad_factor=scale,
        lr=lr,
        momentum=float(momentum),
        gain=1.0 - float(dampening),
        first_use=bool(first_run),
        nesterov=bool(nesterov),
        **updates.weight_decay(weight_decay, wd_after_momentum),
    )


def multi_tensor_adam(chunk_size: int, flag: Tensor, tensor_lists: Lists, /, *scalars: Any) -> None:
    """Adam, whatever the flag says.

    The scalars are lr, beta1, beta2, eps, step, mode, bias_correction and weight_decay. Mode 1
    decouples the weight decay.
    """
    lists = checked(flag, tensor_lists, "grads params exp_avgs exp_avg_sqs")
    updates.ADAM.apply(*lists, None, None, **_adam_arguments(*scalars))


def multi_tensor_adam_capturable(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, /, *scalars: Any
) -> None:
    """`multi_tensor_adam` with a last argument ``inv_scale``, which unscales the gradients.

    Does nothing if the flag is set.
    """
    lists = checked(flag, tensor_lists, "grads params exp_avgs exp_avg_sqs")
    updates.ADAM.apply(*lists, None, lists[0], skip=flag, **_adam_arguments(*scalars))


def multi_tensor_adam_capturable_master(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, /, *scalars: Any
) -> None:
    """`multi_tensor_adam_capturable` on the fp32 masters of a fifth list."""
    names = "grads params exp_avgs exp_avg_sqs masters"
    grads, params, m, v, masters = checked(flag, tensor_lists, names)
    updates.ADAM.apply(grads, masters, m, v, params, grads, skip=flag, **_adam_arguments(*scalars))


def _adam_arguments(
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    count: int | Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: Number,
    inv_scale: Number = 1.0,
) -> dict[str, Any]:
    return {
        "lr": lr,
        "grad_factor": inv_scale,
        **updates.moments((beta1, beta2), Step.of(count), bool(bias_correction)),
        **updates.weight_decay(weight_decay, bool(mode)),
        **updates.adam_form(float(eps)),
    }


def multi_tensor_adagrad(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: Lists,
    lr: Number,
    eps: Number,
    mode: int,
    weight_decay: Number,
    /,
) -> None:
    """Adagrad, whatever the flag says. Mode 1 decouples the weight decay."""
    lists = checked(flag, tensor_lists, "grads params sums")
    decay = updates.weight_decay(weight_decay, bool(mode))
    updates.ADAGRAD.apply(*lists, None, grad_factor=1.0, lr=lr, eps=float(eps), **decay)


def multi_tensor_novograd(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: Lists,
    grad_norms: Tensor,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    count: int,
    bias_correction: int,
    weight_decay: Number,
    grad_averaging: int,
    mode: int,
    norm_type: int,
    /,
) -> None:
    """NovoGrad, which also updates ``grad_norms``, and sets the flag if one is not finite."""
    lists = checked(flag, tensor_lists, "grads params exp_avgs")
    layerwise.check_norm_type(norm_type)
    layerwise.novograd(
        [*lists, None],
        per_tensor("grad_norms", grad_norms, len(lists[0])),
        norm_type=norm_type,
        inside_moment=mode == 0,
        weight_decay=float(weight_decay),
        skip=None,
        lr=lr,
        eps=float(eps),
        **updates.moments(
            (beta1, beta2), Step.of(count), bool(bias_correction), bool(grad_averaging)
        ),
    )
    step.check_finite([grad_norms], flag)
