"""The function casts, and ``amp.init``, the entry point that came before ``initialize``."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import wrapt

from apex_compat import _torch_support
from apex_compat._forward.user_functions import Rule, caster, register
from apex_compat.amp import _levels, lists
from apex_compat.amp._amp_state import _amp_state
from apex_compat.amp._global_casts import GlobalCasts
from apex_compat.amp.handle import AmpHandle, NoOpHandle

__all__ = [
    "float_function",
    "half_function",
    "init",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
]

F = TypeVar("F", bound=Callable[..., Any])


def half_function(fn: F) -> F:
    """Decorator: cast floating tensor arguments to the level's 16-bit type."""
    return _decorated(fn, Rule.HALF)


def float_function(fn: F) -> F:
    """Decorator: cast floating tensor arguments to fp32. At O1, ops inside are still autocast."""
    return _decorated(fn, Rule.FLOAT)


def promote_function(fn: F) -> F:
    """Decorator: cast floating tensor arguments to the widest type among them."""
    return _decorated(fn, Rule.PROMOTE)


def _decorated(fn: Any, rule: Rule) -> Any:
    return wrapt.FunctionWrapper(fn, caster(rule))


def register_half_function(module: Any, name: str) -> None:
    """Apply `half_function` to ``module.name``, before or after ``initialize``."""
    register(module, name, Rule.HALF)


def register_float_function(module: Any, name: str) -> None:
    """Apply `float_function` to ``module.name``, before or after ``initialize``."""
    register(module, name, Rule.FLOAT)


def register_promote_function(module: Any, name: str) -> None:
    """Apply `promote_function` to ``module.name``, before or after ``initialize``."""
    register(module, name, Rule.PROMOTE)


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> NoOpHandle:
    """Turn the O1 casts on for everything that follows, and return a handle to scale losses with.

    ``binary_cross_entropy`` runs in fp32, with a warning unless ``allow_banned`` is set.
    """
    if not enabled:
        return NoOpHandle()
    _torch_support.require_amp()
    if isinstance(loss_scale, bool):  # until 2019 the second argument was enable_caching
        enable_caching, loss_scale = bool(loss_scale), "dynamic"
    level = _levels.level_named("O1")
    properties, _ = _levels.with_overrides(level, {"loss_scale": loss_scale})
    policy = _levels.policy_for(properties, None)
    handle = AmpHandle(loss_scale, enable_caching, verbose)
    edits = lists.edits()
    if hasattr(_amp_state, "handle"):
        _amp_state.handle._deactivate()
    handle.casts = GlobalCasts(policy, "cuda" if torch.cuda.is_available() else "cpu", allow_banned)
    lists.apply(edits)
    _amp_state.handle, _amp_state.policy, _amp_state.loss_scale = handle, policy, policy.loss_scale
    return handle
