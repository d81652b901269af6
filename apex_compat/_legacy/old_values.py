"""``--as-torch``: what an older torch gave, where today's gives another value and no error.

Each function gets today's function and the arguments of a call from one of the user's files.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from apex_compat._catalog.behaviours import CHANGES, Change
from apex_compat._legacy import callers, targets
from apex_compat._legacy.cures.tensors import is_integer, truncated
from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.targets import Function

__all__ = ["install"]


def install(hooks: Hooks, release: tuple[int, int]) -> None:
    """The oldest change goes on top, so that it sees a call first."""
    for change in sorted(CHANGES, key=lambda change: change.until, reverse=True):
        for target in change.targets if release <= change.until else ():
            targets.wrap(hooks, target, functools.partial(_for_the_user, change))


def _for_the_user(change: Change, today: Function) -> Function:
    old, passed_over = globals()[change.function], ("torch",) * change.through_torch

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and callers.is_users(callers.caller(*passed_over)):
            return old(today, *args, **kwargs)
        return today(*args, **kwargs)  # your call: apex_compat only passes it on

    return call


def logical_not(today: Function, x: Tensor) -> Any:
    return x.logical_not().byte() if x.dtype is torch.uint8 else today(x)


def add_masks(today: Function, x: Tensor, other: Any) -> Any:
    both = x.dtype is torch.bool and getattr(other, "dtype", None) is torch.bool
    return today(x.byte() if both else x, other)


def truncate_operand(today: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A bool tensor is left out: as a mask it is nearly always converted first."""
    if is_integer(x) and x.dtype is not torch.bool:
        args = tuple(map(truncated, args))
    return today(x, *args, **kwargs)


def align_corners(today: Function, *args: Any, **kwargs: Any) -> Any:
    given = isinstance(args[-1], bool) if args else False
    if not given and kwargs.get("align_corners") is None:
        kwargs["align_corners"] = True
    return today(*args, **kwargs)


def divide(today: Function, input: Any, other: Any, **kwargs: Any) -> Any:
    if is_integer(input) and is_integer(other) and "rounding_mode" not in kwargs:
        return torch.div(_counting(input), other, rounding_mode="trunc", **kwargs)
    return today(input, other, **kwargs)


def over(today: Function, x: Tensor, number: Any) -> Any:
    if is_integer(x) and is_integer(number):
        return torch.div(number, x, rounding_mode="trunc")
    return today(x, number)


def floor_divide(today: Function, input: Any, other: Any, **kwargs: Any) -> Any:
    if not isinstance(other, (Tensor, int, float)):
        return today(input, other, **kwargs)
    return torch.div(input, other, rounding_mode="trunc", **kwargs)


def floor_over(today: Function, x: Tensor, number: Any) -> Any:
    return torch.div(number, x, rounding_mode="trunc")


def full(today: Function, size: Any, fill_value: Any, **kwargs: Any) -> Any:
    if is_integer(fill_value) and kwargs.get("dtype") is None and kwargs.get("out") is None:
        kwargs["dtype"] = torch.get_default_dtype()
    return today(size, fill_value, **kwargs)


def interpolate(today: Function, input: Any, size: Any = None, *args: Any, **kwargs: Any) -> Any:
    if size is None and len(args) < 4 and kwargs.get("recompute_scale_factor") is None:
        kwargs["recompute_scale_factor"] = True
    return today(input, size, *args, **kwargs)


def clamp(today: Function, input: Tensor, *bounds: Any, **kwargs: Any) -> Any:
    if is_integer(input):
        bounds = tuple(map(_bound, bounds))
        kwargs |= {name: _bound(kwargs[name]) for name in ("min", "max") if name in kwargs}
    return today(input, *bounds, **kwargs)


def zero_grad(today: Function, owner: Any, set_to_none: bool = False) -> Any:
    return today(owner, set_to_none)


def _bound(value: Any) -> Any:
    return None if isinstance(value, float) and abs(value) == torch.inf else truncated(value)


def _counting(value: Any) -> Any:
    return value.byte() if getattr(value, "dtype", None) is torch.bool else value
