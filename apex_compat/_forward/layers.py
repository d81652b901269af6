"""Matching a layer's inputs to its weights.

Only calls that torch would refuse are changed, so what ran under apex keeps its bits.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from apex_compat import _torch_private
from apex_compat._forward import state
from apex_compat._forward.nested import Mapper
from apex_compat._policy import HALF_DTYPES

Forward = Callable[..., Any]

#: From this use on within one forward pass, a layer's uses share one half copy of its weights.
SHARE_FROM_USE = 4
#: Query, key and value at most. What follows them is a mask, which may be fp32 on purpose.
_OPERANDS = 3
_PASSIVE = frozenset(f"torch.nn.modules.{name}" for name in ("activation", "dropout", "flatten"))
_MIXABLE = (torch.float32, *HALF_DTYPES)


class Layer(enum.Enum):
    """What we know about a module's ``forward``."""

    PLAIN = "takes operands of its weights' dtype"
    RECURRENT = "takes a state of that dtype too"


def classify(module: nn.Module, hidden: bool) -> Layer | None:
    """A user's ``forward`` may mix dtypes on purpose, so it is left to repair."""
    if isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        return Layer.RECURRENT
    if _weight_dtype(module) is None:
        return None
    home = getattr(type(module).forward, "__module__", None) or ""
    built_in = home.startswith("torch.nn.") and home != "torch.nn.modules.loss"
    if isinstance(module, _torch_private.BatchNorm) and _weight_dtype(module) == torch.float32:
        return None  # takes any input
    return Layer.PLAIN if built_in or hidden else None


def is_passive(module: nn.Module) -> bool:
    """Whether it is one of torch's activations or the like, which take any dtype."""
    return type(module).__module__ in _PASSIVE and not any(True for _ in module.parameters())


def call_with_weights(
    module: nn.Module, half: torch.dtype, forward: Forward, args: tuple[Any, ...], kwargs: Any
) -> Any:
    """A half layer casts fp32 operands. An fp32 layer runs half operands under autocast."""
    weight = _weight_dtype(module)
    if len(args) == 1 and getattr(args[0], "dtype", None) is weight:
        return forward(*args, **kwargs)
    if weight in HALF_DTYPES:
        args = matched_operands(module, args)
    elif weight is torch.float32 and args and getattr(args[0], "dtype", None) in HALF_DTYPES:
        region = state.local.state.region
        if not region.paused:
            with state.entered(state.casting(region.device_type, half)):
                return forward(*args, **kwargs)
    return forward(*args, **kwargs)


def matched_operands(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    weight = _weight_dtype(module)
    if weight not in HALF_DTYPES:
        return args
    return (*(_to(arg, weight) for arg in args[:_OPERANDS]), *args[_OPERANDS:])


def recurrent_arguments(
    module: nn.Module, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The input and the state in the dtype that the layer will compute in."""
    dtype = _weight_dtype(module)
    if dtype not in _MIXABLE:
        return args, kwargs
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    return Mapper(lambda tensor: _to(tensor, dtype))((args, kwargs))


def call_sharing_weights(forward: Forward, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Run a layer that is being used in a loop, with autocast's weight cache on.

    Without it, a decoder of 500 steps would keep 500 half copies of its weights for backward.
    """
    if not torch.is_grad_enabled() or torch.is_autocast_cache_enabled():
        return forward(*args, **kwargs)
    torch.set_autocast_cache_enabled(True)
    try:
        return forward(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(False)


def _to(value: Any, dtype: torch.dtype | None) -> Any:
    return value.to(dtype) if isinstance(value, torch.Tensor) and value.dtype in _MIXABLE else value


def _weight_dtype(module: nn.Module) -> torch.dtype | None:
    """Read at each call, since scripts call ``layer.float()`` after ``initialize``."""
    for param in _torch_private.own_parameters(module).values():
        if param is not None:
            return param.dtype
    if nn.utils.parametrize.is_parametrized(module):
        return next(module.parameters()).dtype
    return next((b.dtype for b in module.buffers(recurse=False) if b.is_floating_point()), None)
