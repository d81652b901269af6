"""The optimizers' update rules. Their twins for the kernels are in ``csrc/common/updates.h``.

Each rule multiplies the gradient by ``grad_factor`` first, which unscales and clips it, and can
write the rounded result to a ``copy`` of the parameter. Weight decay comes as two numbers: ``l2``
is added to the gradient, and ``decay`` to the update.
"""

import math
from collections.abc import Sequence
from ctypes import c_float, c_int32
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .lists import ListKernel, Rule
from .runtime import Family, Pointer, Scalar, struct

FAMILY = Family("updates")


class Step(NamedTuple):
    """The number of an update, from 1: the sum of a part on the host and one on the device."""

    host: int
    device: Tensor | None = None

    @classmethod
    def of(cls, count: int | Tensor) -> "Step":
        """A count that is wholly in one place or the other."""
        return cls(0, count.int()) if isinstance(count, Tensor) else cls(int(count))


def moments(
    betas: Sequence[float | Tensor], step: Step, bias_correction: bool, grad_averaging: bool = True
) -> dict[str, Any]:
    """The arguments of the rules that keep moving averages."""
    beta1, beta2 = map(float, betas)
    return {
        "step_offset": step.device,
        "step": step.host,
        "beta1": beta1,
        "beta2": beta2,
        "gain1": 1.0 - beta1 if grad_averaging else 1.0,
        "gain2": 1.0 - beta2,
        # 1 - beta ** t loses half its digits in fp32, and -expm1(t * log(beta)) loses none.
        "log_beta1": math.log(beta1) if bias_correction and beta1 > 0 else -math.inf,
        "log_beta2": math.log(beta2) if bias_correction and beta2 > 0 else -math.inf,
    }


def weight_decay(amount: float | Tensor, decoupled: bool) -> dict[str, Any]:
    """The two weight decay arguments of a rule."""
    return {"l2": 0.0, "decay": float(amount)} if decoupled else {"l2": float(amount), "decay": 0.0}


def adam_form(eps: float, of_2019: bool = False, eps_inside_sqrt: bool = False) -> dict[str, Any]:
    """The arguments that choose among Adam's forms.

    The one of 2019 corrects the bias in the learning rate, and not in the moments.
    """
    outside, inside = (0.0, eps) if eps_inside_sqrt else (eps, 0.0)
    return {"eps": outside, "eps_inside": inside, "correct_lr": of_2019}


def _corrections(r: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The bias corrections of both moments, given the arguments from `moments`."""
    step = torch.full((), r.step, dtype=like.dtype, device=like.device)
    if r.step_offset is not None:
        step = step + r.step_offset.reshape(()).to(like.device)
    return -torch.expm1(step * r.log_beta1), -torch.expm1(step * r.log_beta2)


_MOMENTS = struct(
    "Moments",
    step_offset=Pointer,
    step=c_int32,
    **dict.fromkeys(["beta1", "beta2", "gain1", "gain2", "log_beta1", "log_beta2"], c_float),
)
_COMMON: dict[str, Any] = {"grad_factor": Scalar, "l2": c_float, "decay": c_float}


def _example(device: torch.device, **more: Any) -> dict[str, Any]:
    step = Step(5, torch.full((1,), -2, dtype=torch.int32, device=device))
    factor = torch.full((), 0.5, dtype=torch.float32, device=device)
    common = {"grad_factor": factor, "l2": 0.25, "decay": 0.125, "lr": 0.1, "eps": 1e-2}
    return moments((0.8, 0.9), step, True) | common | more


def _example_norms(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.arange(rows * columns, dtype=torch.float32, device=device).view(rows, -1) % 5


def _advance(r: Any, grad: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return r.beta1 * m + r.gain1 * grad, r.beta2 * v + r.gain2 * grad * grad


def _adam(r: Any, grad: Tensor, param: Tensor, m: Tensor, v: Tensor) -> dict[str, Tensor]:
    c1, c2 = _corrections(r, param)
    unscaled = grad * r.grad_factor
    m, v = _advance(r, unscaled + r.l2 * param, m, v)
    if r.correct_lr:
        lr, update = r.lr * c2.sqrt() / c1, m / ((v + r.eps_inside).sqrt() + r.eps)
    else:
        lr, update = r.lr, (m / c1) / ((v / c2 + r.eps_inside).sqrt() + r.eps)
    param = param - lr * (update + r.decay * param)
    return {"param": param, "m": m, "v": v, "copy": param, "unscaled": unscaled}


def _sgd(r: Any, grad: Tensor, param: Tensor, buffer: Any) -> dict[str, Tensor]:
    update = grad * r.grad_factor + r.l2 * param
    if r.momentum != 0:
        buffer = update if r.first_use else r.momentum * buffer + r.gain * update
        update = update + r.momentum * buffer if r.nesterov else buffer
    param = param - r.lr * (update + r.decay * param)
    return {"param": param, "buffer": buffer, "copy": param}


def _adagrad(r: Any, grad: Tensor, param: Tensor, total: Tensor) -> dict[str, Tensor]:
    grad = grad * r.grad_factor + r.l2 * param
    total = total + grad * grad
    param = param - r.lr * (grad / (total.sqrt() + r.eps) + r.decay * param)
    return {"param": param, "sum": total, "copy": param}


def _novograd(r: Any, grad: Tensor, param: Tensor, m: Tensor) -> dict[str, Tensor]:
    c1, c2 = _corrections(r, param)
    divisor = r.norms[r.index] / c2.sqrt() + r.eps
    grad = grad * r.grad_factor
    m = r.beta1 * m + r.gain1 * ((grad / divisor if r.inside_moment else grad) + r.l2 * param)
    param = param - r.lr * (m / (c1 if r.inside_moment else c1 * divisor) + r.decay * param)
    return {"param": param, "m": m, "copy": param}


def _lamb_direction(r: Any, grad: Tensor, param: Tensor, m: Tensor, v: Tensor) -> dict[str, Any]:
    c1, c2 = _corrections(r, param)
    m, v = _advance(r, grad * r.grad_factor + r.l2 * param, m, v)
    decay = r.decay if r.decays is None else r.decays[r.index]
    update = (m / c1) / ((v / c2).sqrt() + r.eps) + decay * param
    return {"m": m, "v": v, "update": update, "terms": [param * param, update * update]}


def _lamb_apply(r: Any, update: Tensor, param: Tensor) -> dict[str, Tensor]:
    rate = r.lr
    if r.norms is not None:
        of_param, of_update = r.norms[r.index]
        rate = rate * torch.where((of_param != 0) & (of_update != 0), of_param / of_update, 1.0)
    param = param - rate * update
    return {"param": param, "copy": param}


ADAM = ListKernel(
    FAMILY,
    "adam",
    Rule(
        struct(
            "Adam",
            moments=_MOMENTS,
            **_COMMON,
            lr=Scalar,
            eps=c_float,
            eps_inside=c_float,
            correct_lr=c_int32,
        ),
        "<grad =param! =m =v >copy?! >unscaled?",
        _adam,
        lambda rows, device: _example(device, eps_inside=1e-2, correct_lr=False),
    ),
)
#: ``buffer`` may be absent only without momentum.
SGD = ListKernel(
    FAMILY,
    "sgd",
    Rule(
        struct(
            "Sgd",
            **_COMMON,
            lr=Scalar,
            momentum=c_float,
            gain=c_float,
            first_use=c_int32,
            nesterov=c_int32,
        ),
        "<grad =param! =buffer >copy?!",
        _sgd,
        lambda rows, device: _example(device, momentum=0.9, gain=0.75, first_use=0, nesterov=1),
    ),
)
ADAGRAD = ListKernel(
    FAMILY,
    "adagrad",
    Rule(
        struct("Adagrad", **_COMMON, lr=Scalar, eps=c_float),
        "<grad =param! =sum >copy?!",
        _adagrad,
        lambda rows, device: _example(device),
    ),
)
NOVOGRAD = ListKernel(
    FAMILY,
    "novograd",
    Rule(
        struct(
            "NovoGrad",
            moments=_MOMENTS,
            **_COMMON,
            lr=Scalar,
            norms=Pointer,
            eps=c_float,
            inside_moment=c_int32,
        ),
        "<grad =param! =m >copy?!",
        _novograd,
        lambda rows, device: _example(
            device, norms=_example_norms(rows, 1, device).view(-1) + 1, inside_moment=False
        ),
    ),
)
LAMB_DIRECTION = ListKernel(
    FAMILY,
    "lamb_direction",
    Rule(
        struct("LambDirection", moments=_MOMENTS, **_COMMON, decays=Pointer, eps=c_float),
        "<grad <param =m =v >update",
        _lamb_direction,
        lambda rows, device: _example(device, decays=_example_norms(rows, 1, device).view(-1)),
        totals=2,
    ),
)
LAMB_APPLY = ListKernel(
    FAMILY,
    "lamb_apply",
    Rule(
        struct("LambApply", lr=Scalar, norms=Pointer),
        "<update =param! >copy?!",
        _lamb_apply,
        lambda rows, device: {"lr": 0.1, "norms": _example_norms(rows, 2, device)},
    ),
)
