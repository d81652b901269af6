"""Opening a scope in the user's own ``torch.autocast`` block.

During backward, that autocast is turned on again when code enables grad mode to recompute.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from apex_compat import _torch_private, _torch_support
from apex_compat._patches import PROTECTION
from apex_compat._scope import blocks, replay, sites, state
from apex_compat._scope.blocks import Block
from apex_compat._scope.state import Change, Replay, local
from apex_compat._threads import is_isolated

#: Gets a torch context manager that was just entered, and returns what to enter with it, if any.
Follower = Callable[[Any], Block | Change | None]

_uncompiled = functools.cache(torch.compiler.disable)


def install(on_first_use: Callable[[], None]) -> None:
    """Patch ``torch.autocast``.

    ``on_first_use`` applies the other patches just before a scope opens, so that a script with no
    autocast is not slowed by them.
    """
    _follow(torch.autocast, functools.partial(_autocast_entered, on_first_use))


def follow_grad_mode() -> None:
    for manager in (torch.enable_grad, torch.set_grad_enabled):
        _follow(manager, _grad_mode_entered, only_in_replay=True)


def _autocast_entered(on_first_use: Callable[[], None], autocast: Any) -> Block | Change | None:
    region = local.state.region
    if region.replay is not None:  # the code sets autocast itself, so replay must not
        return Change(state.here().but(replay=Replay(region.replay.autocast, pending=False)))
    if region.in_user_autocast:
        off = not _torch_private.any_autocast_enabled()
        unchanged = off is region.user_autocast_off
        return None if unchanged else Change(state.here().but(user_autocast_off=off))
    if region.in_amp or region.dtype is not None:
        return None
    if not (PROTECTION and torch.is_autocast_enabled(autocast.device)):
        return None
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _in_fx() or is_isolated():
        return None
    if not _torch_support.protection.available():
        return None
    on_first_use()
    if not _torch_private.in_backward():
        site = blocks.site_of_line(sites.callers(), "torch.autocast block")
        scope = blocks.scope_at(site).but(in_user_autocast=True, device_type=autocast.device)
        return Block(scope, torch.is_grad_enabled())
    if not torch.is_grad_enabled():  # a hand-written derivative under custom_bwd
        return None
    # torch is recomputing a checkpoint whose forward pass needed no repair, and so stored no scope.
    # Custom Functions inside it still need one.
    site = blocks.site_of_line("recomputation", "recomputation")
    return Change(blocks.scope_at(site).but(in_user_autocast=True, device_type=autocast.device))


def _in_fx() -> bool:
    """fx replaces ``Module.__call__`` as it traces, and would later drop a patch made then."""
    home = getattr(torch.nn.Module.__call__, "__globals__", {}).get("__name__")
    return bool(home == torch.fx.Tracer.__module__)


def _grad_mode_entered(_: Any) -> Change | None:
    pending = local.state.region.replay
    if pending is None or not pending.pending or not torch.is_grad_enabled():
        return None
    return Change(replay.resumed(state.here()))


def _follow(manager: type, follower: Follower, only_in_replay: bool = False) -> None:
    """Call ``follower`` on entering this context manager, and undo what it returns on leaving.

    torch.compile skips a function that mentions neither a tensor nor ``torch``, so the two
    replacements below must mention neither.
    """

    def entering(enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(enter)
        def __enter__(self: Any) -> Any:
            result = enter(self)
            if is_dynamo_compiling():
                return result
            region = local.state.region
            if not (region.compiled or (only_in_replay and region.replay is None)):
                compiling = "torch._dynamo" in sys.modules
                (_uncompiled(_begin) if compiling else _begin)(self, follower)
            return result

        return __enter__

    def exiting(leave: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(leave)
        def __exit__(self: Any, *error: Any) -> Any:
            try:
                followed = None if is_dynamo_compiling() else local.state.blocks
                if followed and (followed[-1][0] is self or not only_in_replay):
                    compiling = "torch._dynamo" in sys.modules
                    (_uncompiled(_end) if compiling else _end)(self, error)
            finally:
                result = leave(self, *error)
            return result

        return __exit__

    PROTECTION.replace(manager, "__enter__", entering)
    PROTECTION.replace(manager, "__exit__", exiting)


def _begin(manager: object, follower: Follower) -> None:
    block = follower(manager)
    local.state.blocks.append((manager, block))
    if block is not None:
        block.__enter__()


def _end(manager: object, error: tuple[Any, ...]) -> None:
    """Leave this manager's block, and later ones that are still open, as in a paused generator."""
    followed = local.state.blocks
    if any(each is manager for each, _ in followed):
        while followed:
            each, block = followed.pop()
            if block is not None:
                block.__exit__(*error)
            if each is manager:
                break


def leave_all() -> None:
    """Close this thread's scopes. Needed if the patches are undone inside an autocast block."""
    if followed := local.state.blocks:
        _end(followed[0][0], (None, None, None))
