"""Which master belongs to which half weight. Optimizers come and go; the pairs stay."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from apex_compat._policy import HALF_DTYPES

# Both are keyed weakly, so they empty themselves as models are dropped.
_masters: Any = WeakIdKeyDictionary()  # weight -> (master, the weight's half dtype)
_wanted: Any = WeakIdKeyDictionary()  # weight -> whether its policy asks for a master

_LINK = "_amp_weight"


class _Link(weakref.ref):  # type: ignore[type-arg]
    """On a master: its weight. A copy or pickle of both keeps the pair, as plain data."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter([("weight", self())])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return OrderedDict(weight=copy.deepcopy(self(), memo))


def expect(weights: Iterable[Tensor], wanted: bool) -> None:
    """Note whether these need masters, for optimizers that are built later."""
    _wanted.update((weight, wanted) for weight in weights)


def expected(params: Iterable[Tensor]) -> bool:
    return any(_wanted.get(param) or _LINK in vars(param) for param in params)


def weight_behind(param: Tensor) -> Tensor:
    """The model's weight if ``param`` is a master, and otherwise ``param``."""
    link = vars(param).get(_LINK)
    weight = link["weight"] if isinstance(link, dict) else link and link()
    if weight is None:
        return param
    if isinstance(link, dict):
        _pair(weight, param)
    return weight  # type: ignore[no-any-return]


def _pair(weight: Tensor, master: Tensor) -> None:
    _masters[weight] = (master, weight.dtype)
    vars(master)[_LINK] = _Link(weight)


def master_of(weight: Tensor) -> Tensor:
    """Its master, made now if need be. It starts from the rounded value, as apex's did."""
    if weight not in _masters:
        with torch.inference_mode(False):
            _pair(weight, weight.detach().float().requires_grad_())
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
