"""Which master belongs to which half weight. Optimizers come and go; the pairs stay."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from apex_compat._policy import HALF_DTYPES

# Both are keyed weakly, so they empty themselves as models are dropped.
_masters: Any = WeakIdKeyDictionary()  # weight -> (master, the weight's half dtype)
_weights: Any = WeakIdKeyDictionary()  # master -> weak reference to its weight


def weight_behind(param: Tensor) -> Tensor:
    """The model's weight if ``param`` is a master, and otherwise ``param``."""
    reference = _weights.get(param)
    weight = None if reference is None else reference()
    return param if weight is None else weight


def has_master(weight: Tensor) -> bool:
    return weight in _masters


def master_of(weight: Tensor) -> Tensor:
    """Its master, made now if need be. It starts from the rounded value, as apex's did."""
    if weight not in _masters:
        with torch.inference_mode(False):
            master = weight.detach().float().requires_grad_()
        _masters[weight] = (master, weight.dtype)
        _weights[master] = weakref.ref(weight)
    master = _masters[weight][0]
    if master.shape != weight.shape:  # the weight was resized through .data
        master.grad, master.data = None, weight.detach().float()
    elif master.device != weight.device or master.stride() != weight.stride():
        grad, master.grad = master.grad, None
        master.data = torch.empty_like(weight, dtype=torch.float32).copy_(master.detach())
        master.grad = None if grad is None else grad.to(master.device)
    return master  # type: ignore[no-any-return]


@torch.no_grad()
def release(weight: Tensor) -> None:
    """End the pair of a weight that is no longer half. It gets the master's values and gradient."""
    if weight.dtype in HALF_DTYPES or weight not in _masters:
        return
    master, half = _masters.pop(weight)
    if master.shape == weight.shape:
        values = master.to(weight.device)
        unedited = values.to(half).to(weight.dtype) == weight
        weight.copy_(torch.where(unedited, values.to(weight.dtype), weight))
        weight.grad = None if master.grad is None else master.grad.to(weight.device, weight.dtype)
