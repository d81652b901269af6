"""Carrying the cast state of a forward pass into whatever recomputes it during backward.

Recomputation starts from one of two places, and each gets the state it was created in: the
backward of a custom Function, or a saved-tensor hook. The code that follows then sets up its own
fp32 islands again, exactly as it did in forward.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from apex_compat import _patches, _torch_private, _torch_support
from apex_compat._forward import function_repair, repair, state
from apex_compat._torch_private import UNPACK_HOOK

_STATE = "_amp_cast_state"
_PREPARED = "_amp_prepared"
#: Functions that see to their own dtypes, such as torch.compile's. Checkpoints do need replay.
_SELF_SUFFICIENT = ("torch.", "apex_compat.")
_CHECKPOINTS = "torch.utils.checkpoint"
_NOTHING = contextlib.nullcontext()


def install() -> None:
    """Patch torch, once. Outside a wrapped model the patches only pass calls on."""
    if _torch_support.replay.available():
        _patches.wrap(saved_tensors_hooks, "__enter__", _enter_hooks)
        _patches.replace(_torch_private.FunctionContext, "__init__", _init_context)
        _patches.wrap(torch.autograd, _torch_private.run_backward.__name__, _run_backward)


def replayed(recorded: state.CastState, function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function`` in a recorded state, with repair on if it was on then."""
    region = recorded.region
    now = recorded._replace(region=region.but(watched=state.local.state.region.watched))
    with state.entered(now), repair.watching() if region.watched else _NOTHING:
        return function(*args)


def _enter_hooks(enter: Any, hooks: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or state.local.state.outside:
        return enter(*args, **kwargs)
    unpack = getattr(hooks, UNPACK_HOOK)
    setattr(hooks, UNPACK_HOOK, functools.partial(replayed, state.CastState.current(), unpack))
    try:
        return enter(*args, **kwargs)
    finally:
        setattr(hooks, UNPACK_HOOK, unpack)


def _run_backward(run: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """A backward pass inherits autocast, which would round the gradients of fp32 islands."""
    thread = state.local.state
    if thread.outside:
        return run(*args, **kwargs)
    thread.effects += 1
    autocast = state.CastState.current().without_autocast().autocast
    with state.entered(state.CastState(None, state.OUTSIDE, autocast)):
        return run(*args, **kwargs)


def _init_context(ctx: Any, *_: Any) -> None:
    """torch builds a context just before each ``forward``, however ``apply`` was reached."""
    thread = state.local.state
    if thread.outside:
        return
    prepared = vars(type(ctx)).get(_PREPARED)
    if prepared is None:
        prepared = _prepare(type(ctx))
    if prepared:
        vars(ctx)[_STATE] = state.CastState.current()
        thread.new_context = ctx


def _prepare(context_class: Any) -> bool:
    """Route this one Function through us, for as long as its class lives."""
    function = _torch_private.function_of(context_class)
    home = function.__module__ or ""
    wanted = home == _CHECKPOINTS or not home.startswith(_SELF_SUFFICIENT)
    if wanted:
        for name in _torch_private.backward_entries(context_class):
            setattr(context_class, name, _backward_through(getattr(context_class, name)))
        unpack = context_class.saved_tensors.__get__
        saved = property(lambda ctx: function_repair.saved_tensors(ctx, unpack))
        context_class.saved_tensors = context_class.saved_variables = saved
        if isinstance(inspect.getattr_static(function, "forward"), classmethod):
            function.forward = _Forward(functools.partial(function.forward))
        else:
            function.forward = _Forward(function.forward)
    setattr(context_class, _PREPARED, wanted)
    return wanted


class _Forward(staticmethod):  # type: ignore[type-arg]
    """A Function's ``forward``, unchanged for every caller but the ``apply`` we are expecting."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        thread = state.local.state
        ctx, thread.new_context = thread.new_context, None
        run = self.__func__
        if ctx is None:
            return run
        return lambda *args, **kwargs: function_repair.forward(owner, ctx, run, args, kwargs)


def _backward_through(apply: Callable[..., Any]) -> Callable[..., Any]:
    def backward(ctx: Any, *grads: Any) -> Any:
        recorded = vars(ctx).get(_STATE)
        if recorded is None:
            return apply(ctx, *grads)
        if _torch_private.opted_out_of_autocast(ctx):
            recorded = recorded.without_autocast()
        function = _torch_private.function_of(type(ctx))
        run = functools.partial(apply, ctx)
        return replayed(recorded, function_repair.backward, function, ctx, run, grads)

    return backward
