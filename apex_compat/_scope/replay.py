"""Carrying the scope of a forward pass into whatever recomputes it during backward.

Recomputation starts from one of two places, and each gets the scope that it was created in: the
backward of a custom Function, or a saved-tensor hook. The code that follows then sets up its own
fp32 islands again, exactly as it did in forward.

For a scope that amp opened, all of that code runs with amp's casts, as it did under apex. For the
user's own autocast, the results of a hand-written derivative must not change. So there autocast
stays off until the code starts to recompute, and `resumed` then turns it on.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling

from apex_compat import _torch_private, _torch_support
from apex_compat._patches import SCOPES
from apex_compat._scope import functions, state
from apex_compat._scope.functions import FunctionHistory
from apex_compat._scope.sites import log
from apex_compat._scope.state import Replay, Scope, local
from apex_compat._torch_private import UNPACK_HOOK, function_of

_SCOPE, _HISTORY = "_amp_scope", "_amp_history"
#: Functions from these packages handle their dtypes themselves, as torch.compile's do.
_SELF_SUFFICIENT = ("torch.", "apex_compat.")
#: torch's checkpoints restore autocast by themselves, but not the rest of a scope.
_CHECKPOINTS = "torch.utils.checkpoint"

#: The context classes that we have patched. Weak, since a script may define a Function every step.
_prepared: "weakref.WeakSet[type]" = weakref.WeakSet()


def install() -> None:
    """Outside a scope, these patches only pass calls on."""
    if _torch_support.replay.available():
        SCOPES.wrap(saved_tensors_hooks, "__enter__", _enter_hooks)
        SCOPES.wrap(torch.autograd, _torch_private.run_backward.__name__, _run_backward)
        SCOPES.replace(_torch_private.FunctionContext, "__init__", lambda _: _init_context)


def resumed(scope: Scope) -> Scope:
    """A scope that is being replayed, with the user's autocast on again."""
    replay = scope.region.replay
    assert replay is not None
    local.state.replays += 1
    region = scope.region.but(replay=Replay(replay.autocast, pending=False, imposed=True))
    return Scope(scope.site, region, replay.autocast)


def _for_backward(scope: Scope, pending: bool) -> Scope:
    """The scope for the backward of code whose forward ran in ``scope``."""
    assert scope.autocast is not None
    if scope.region.in_amp or scope.region.dtype is not None:
        return scope
    replay = None
    if scope.region.in_user_autocast and scope.autocast.enabled:
        replay = Replay(scope.autocast, pending)
    return Scope(scope.site, scope.region.but(replay=replay))


def _needs_no_scope(region: state.Region) -> bool:
    """Whether only torch's autocast state needs restoring, as in an unwatched torch.amp step."""
    return not (region.in_amp or region.paused or region.dtype or region.watcher)


def _enter_hooks(enter: Any, hooks: Any, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling() or (local.state.site is None and local.state.region is state.OUTSIDE):
        return enter(*args, **kwargs)
    unpack = getattr(hooks, UNPACK_HOOK)
    torchs = str(getattr(unpack, "__module__", "")).startswith("torch.")
    if torch.compiler.is_compiling() or (torchs and _needs_no_scope(local.state.region)):
        return enter(*args, **kwargs)
    scope = _for_backward(Scope.current(), pending=not torchs)
    try:
        setattr(hooks, UNPACK_HOOK, functools.partial(scope.run, unpack))
        return enter(*args, **kwargs)
    finally:
        setattr(hooks, UNPACK_HOOK, unpack)


def _run_backward(run: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Turn our autocast off for a backward pass, or it would round fp32 islands' gradients."""
    thread = local.state
    thread.effects += 1
    try:
        if thread.site is None and thread.region is state.OUTSIDE:
            return run(*args, **kwargs)
        region = thread.region
        ours = (
            region.in_amp or region.dtype is not None or (region.replay and region.replay.imposed)
        )
        autocast = state.Autocast.current(region.device_type).off() if ours else None
        return Scope(None, state.OUTSIDE, autocast).run(run, *args, **kwargs)
    finally:
        log.passes += not _torch_private.in_backward()


def _init_context(ctx: Any, *_: Any) -> None:
    """Notice a custom Function that is about to run in a scope.

    torch builds a context just before each ``forward``, even if the caller saved ``apply`` earlier.
    """
    thread = local.state
    if thread.site is None and (thread.region is state.OUTSIDE or thread.region.compiled):
        return
    if not hasattr(ctx, _HISTORY) and not _prepare(type(ctx)):
        return
    history = getattr(ctx, _HISTORY)
    if _needs_no_scope(thread.region) and (history is None or history.needs_no_scope()):
        return
    if history is None:
        vars(ctx)[_SCOPE] = _for_backward(Scope.current(), pending=False)
    else:
        thread.new_context = ctx


def _prepare(context_class: Any) -> bool:
    """Patch one Function for replay and repair. False for torch's and our own, which need none."""
    function = function_of(context_class)
    home = function.__module__ or ""
    if home != _CHECKPOINTS and home.startswith(_SELF_SUFFICIENT):
        return False
    SCOPES.add("each custom Function that runs in a scope", lambda: _unprepare_all)
    _prepared.add(context_class)
    setattr(context_class, _HISTORY, None if home == _CHECKPOINTS else FunctionHistory())
    for name in _torch_private.backward_entries(context_class):
        setattr(context_class, name, _backward_through(getattr(context_class, name)))
    if home != _CHECKPOINTS:
        saved = functions.saved_tensors(context_class.saved_tensors.__get__)
        context_class.saved_tensors = context_class.saved_variables = saved
        forward = inspect.getattr_static(function, "forward")
        if not isinstance(forward, _Forward):
            function.forward = _Forward(forward, inherited="forward" not in vars(function))
    return True


def _unprepare_all() -> None:
    for context_class in list(_prepared):
        entries = _torch_private.backward_entries(context_class)
        ours = {*entries, "saved_tensors", "saved_variables", _HISTORY}
        for name in ours & {*vars(context_class)}:
            delattr(context_class, name)
        function = function_of(context_class)
        if isinstance(ours := vars(function).get("forward"), _Forward):
            if ours.inherited:
                del function.forward
            else:
                function.forward = ours.original
    _prepared.clear()


class _Forward(staticmethod):  # type: ignore[type-arg]
    """A Function's ``forward``.

    ``apply`` fetches it just after making a context, and then gets a version that can be repaired.
    Any other caller gets the original.
    """

    def __init__(self, original: Any, inherited: bool) -> None:
        super().__init__(getattr(original, "__func__", original))
        self.original, self.inherited = original, inherited
        self._bind = getattr(original, "__get__", lambda *_: original)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        run, thread = self._bind(None, owner), local.state
        ctx = thread.new_context
        if ctx is None or function_of(ctx) is not owner:
            return run
        thread.new_context = None
        return functools.partial(_forward, ctx, run)


def _forward(ctx: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    history = getattr(type(ctx), _HISTORY)
    result = functions.forward(function_of(ctx), history, ctx, run, args, kwargs)
    scope = Scope.current()
    if _torch_private.opted_out_of_autocast(ctx):
        scope = scope.without_autocast()
    vars(ctx)[_SCOPE] = _for_backward(scope, pending=history.ran_in_half)
    return result


def _backward_through(apply: Callable[..., Any]) -> Callable[..., Any]:
    def backward(ctx: Any, *grads: Any) -> Any:
        scope = vars(ctx).get(_SCOPE)
        if scope is None:
            return apply(ctx, *grads)
        if (history := getattr(type(ctx), _HISTORY)) is None:
            return scope.run(apply, ctx, *grads)
        replays = local.state.replays
        result = scope.run(functions.backward, function_of(ctx), history, ctx, apply, grads)
        history.recomputes = history.recomputes or local.state.replays != replays
        return result

    return backward
