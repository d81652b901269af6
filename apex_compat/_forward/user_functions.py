"""Casting the arguments of functions that the user has marked."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch

from apex_compat._forward.process import process
from apex_compat._patches import MODELS
from apex_compat._scope import state
from apex_compat._scope.nested import Mapper, tensors_in


class Rule(enum.Enum):
    HALF = "the policy's 16-bit type"
    FLOAT = "fp32"
    PROMOTE = "the widest type among them"


#: By the id of its owner and its name: each registered function's owner and rule.
_registered: dict[tuple[int, str], tuple[Any, Rule]] = {}


def caster(rule: Rule) -> Callable[..., Any]:
    """A wrapt wrapper that casts the arguments, once amp is initialized with a 16-bit type."""

    def call(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        half = process.half_dtype
        if half is None or state.local.state.region.paused:
            return wrapped(*args, **kwargs)
        receiver = isinstance(instance, torch.Tensor)  # a patched tensor method
        values = [instance] * receiver + [*args, *kwargs.values()]
        dtype = {Rule.HALF: half, Rule.FLOAT: torch.float32}.get(rule) or _widest(values)
        cast = Mapper(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        values = [cast(value) if _is_operand(value) else value for value in values]
        if receiver:
            wrapped = _rebound(wrapped, values.pop(0))
        return wrapped(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return call


def register(owner: Any, name: str, rule: Rule) -> None:
    """Patch someone else's function. A later rule for the same one replaces the earlier."""
    if not hasattr(owner, name):
        raise ValueError(
            f"No function named {name} in {getattr(owner, '__name__', owner)}. Pass the module or "
            "class that holds it, and its name as a string."
        )
    _registered[id(owner), name] = owner, rule
    patch_registered()


def patch_registered() -> None:
    """``restore`` takes the patches off, and the next ``initialize`` puts them back."""
    for key, (owner, _) in _registered.items():
        MODELS.wrap(owner, key[1], functools.partial(_by_rule, key), "each registered function")


def forget_registered() -> None:
    _registered.clear()


def _by_rule(key: tuple[int, str], wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    if key not in _registered:
        return wrapped(*args, **kwargs)
    return caster(_registered[key][1])(wrapped, instance, args, kwargs)


def _is_operand(value: Any) -> bool:
    """As in apex: a tensor, or a sequence of them. Dicts and objects are left alone."""
    return isinstance(value, (torch.Tensor, list, tuple))


def _widest(values: list[Any]) -> torch.dtype:
    operands = tensors_in([value for value in values if _is_operand(value)])
    dtypes = [tensor.dtype for tensor in operands if tensor.is_floating_point()]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.float32


def _rebound(method: Any, tensor: torch.Tensor) -> Any:
    """The same method on another tensor. C methods are looked up again, in torch's base."""
    function = getattr(method, "__func__", None) or getattr(method, "func", None)
    if function is None:
        return getattr(super(torch.Tensor, tensor), method.__name__)
    return functools.partial(function, tensor)
