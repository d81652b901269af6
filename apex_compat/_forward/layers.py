"""Matching a layer's inputs to its weights.

Only calls that torch would refuse are changed, so what ran under apex keeps its bits.
"""

import enum
import inspect
from typing import Any

import torch
from torch import nn

from apex_compat import _torch_private
from apex_compat._policy import HALF_DTYPES
from apex_compat._scope.nested import Mapper

#: From this use on within one forward pass, a layer's uses share one half copy of its weights.
SHARE_FROM_USE = 4
#: How many arguments are cast: query, key and value. A mask after them may be fp32 on purpose.
_OPERANDS = 3
_PASSIVE = frozenset(f"torch.nn.modules.{name}" for name in ("activation", "dropout", "flatten"))
_MIXABLE = (torch.float32, *HALF_DTYPES)


class Layer(enum.Enum):
    """What we know about a module's ``forward``."""

    PLAIN = "takes operands of its weights' dtype"
    RECURRENT = "takes a state of that dtype too"


def classify(module: nn.Module, hidden: bool) -> Layer | None:
    """None for a user's own ``forward``: it may mix dtypes on purpose, so it gets no casts."""
    if isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        return Layer.RECURRENT
    if isinstance(module, torch.jit.ScriptModule) or weight_dtype(module) is None:
        return None
    if isinstance(module, _torch_private.BatchNorm) and weight_dtype(module) == torch.float32:
        return None  # takes any input
    return Layer.PLAIN if is_built_in(module) or hidden else None


def is_built_in(module: nn.Module) -> bool:
    """Whether the module runs one of torch's layers. Losses do not count: they may take fp32."""
    home = getattr(type(module).forward, "__module__", None) or ""
    return home.startswith("torch.nn.") and home != "torch.nn.modules.loss"


def is_passive(module: nn.Module) -> bool:
    """Whether it is a container, or takes any dtype as torch's activations do."""
    if inspect.getattr_static(module, "forward") is nn.Module.forward:
        return True
    return type(module).__module__ in _PASSIVE and not any(True for _ in module.parameters())


def mismatch(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Whether a floating operand has another dtype than the weights."""
    given = {getattr(arg, "dtype", None) for arg in args[:_OPERANDS]}
    return bool(given.intersection(_MIXABLE) - {weight_dtype(module)})


def needs_autocast(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Whether an fp32 layer is being given half."""
    given_half = bool(args) and getattr(args[0], "dtype", None) in HALF_DTYPES
    return given_half and weight_dtype(module) is torch.float32


def matched_operands(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands, cast to the dtype of the layer's half weights."""
    weight = weight_dtype(module)
    if weight not in HALF_DTYPES:
        return args
    return (*(_to(arg, weight) for arg in args[:_OPERANDS]), *args[_OPERANDS:])


def fits_norm(module: nn.Module, x: object) -> bool:
    """Whether `op_rules.norm` would only pass on this call of a LayerNorm or GroupNorm."""
    if type(x) is not torch.Tensor:
        return False
    params, dtype = _torch_private.own_parameters(module), x.dtype
    if "weight" not in params or "bias" not in params:  # a parametrization or a replica
        return False
    if dtype not in HALF_DTYPES or (x.is_cuda and torch.is_autocast_enabled("cuda")):
        return True
    weight, bias = params["weight"], params["bias"]
    return (weight is None or weight.dtype is dtype) and (bias is None or bias.dtype is dtype)


def recurrent_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The input and the state in the dtype that the layer will compute in."""
    dtype = weight_dtype(module)
    if dtype not in _MIXABLE:
        return args, kwargs
    device_type = next(module.parameters()).device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    cast = Mapper(lambda tensor: _to(tensor, dtype))
    named = {name: cast(arg) if name in ("input", "hx") else arg for name, arg in kwargs.items()}
    return (*cast(args[:2]), *args[2:]), named


def hidden_from_the_cache(value: Any) -> Any:
    """Views of the leaf inputs. Autocast would cache a leaf like a weight, and miss its edits."""
    return Mapper(lambda t: t.view_as(t) if t.is_leaf and t.requires_grad else t)(value)


def _to(value: Any, dtype: torch.dtype | None) -> Any:
    return value.to(dtype) if isinstance(value, torch.Tensor) and value.dtype in _MIXABLE else value


def weight_dtype(module: nn.Module) -> torch.dtype | None:
    """The dtype of its first parameter, or else of its first floating buffer."""
    for param in _torch_private.own_parameters(module).values():
        if param is not None:
            return param.dtype
    if nn.utils.parametrize.is_parametrized(module):
        return next(module.parameters()).dtype
    return next((b.dtype for b in module.buffers(recurse=False) if b.is_floating_point()), None)
