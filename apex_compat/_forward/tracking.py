"""Following the calls of modules that amp never wrapped, under ``protect``.

Nothing is put on such a module, so what the script saves does not depend on this package.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import wrapt
from torch import nn
from torch.compiler import is_dynamo_compiling

from apex_compat import _torch_private, _torch_support
from apex_compat._forward.casts import casts_of
from apex_compat._patches import PROTECTION
from apex_compat._scope import blocks, refusals, repair, replay, state
from apex_compat._scope.sites import Opener, Site
from apex_compat._scope.state import Scope, local
from apex_compat._torch_private import any_autocast_enabled, forward_pre_hooks


@dataclass(slots=True)
class _Seen:
    """One module that a scope has called.

    Attributes:
        autocast: whether autocast was on in those calls, outside backward. It may hold both.
        fast: each (training, autocast) in which its calls need neither replay nor a watch.
    """

    site: Site
    forget: object
    autocast: set[bool] = field(default_factory=set)
    fast: set[tuple[bool, bool]] = field(default_factory=set)


#: By the id of a module's table of hooks, which DataParallel's replicas share with it.
_seen: dict[int, _Seen] = {}
#: By a module's id: the values of ``training`` in which it takes the fast path under autocast. Each
#: maps to the weak reference that removes the entry when the module is freed.
_fast: dict[int, dict[bool, object]] = {}


def install() -> None:
    _seen.clear()
    _fast.clear()
    if _torch_support.protected_modules.available():
        PROTECTION.replace(nn.Module, "__call__", _tracking)


def _tracking(call: Callable[..., Any]) -> Callable[..., Any]:
    def in_any_scope(module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not is_dynamo_compiling() and local.state.region.in_user_autocast:
            return _tracked(call, module, args, kwargs)
        return call(module, *args, **kwargs)

    ours = _torch_private.module_call(call, _fast, state.slow_path_threads, in_any_scope)
    wrapt.register_post_import_hook(
        lambda _: _torch_private.compile_only_callees(ours, in_any_scope), _torch_private.EVAL_FRAME
    )
    return ours  # type: ignore[no-any-return]


def _tracked(call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    if (casts := casts_of(module)) is not None and casts.policy.half_dtype is not None:
        return call(module, *args, **kwargs)
    thread, seen, on = local.state, _seen_of(module), any_autocast_enabled()
    training, again = module.training, thread.region.replay
    if thread.region.watcher is not None:
        blocks.count_module_call()
    elif (training, on) in seen.fast and not (again and (again.pending or not on)):
        return call(module, *args, **kwargs)
    thread.effects += 1
    scope, site = Scope(seen.site, thread.region), seen.site
    if again is None:
        seen.autocast.add(on)
    elif not on and (seen.autocast == {True} or (again.pending and seen.autocast != {False})):
        # Autocast is off in backward, or the recomputing library turned it off, as revlib does.
        scope = replay.resumed(scope)
    elif again.imposed and seen.autocast == {False}:
        scope = scope.without_autocast()
    result = (scope if training in site.settled else repair.watched(scope)).run(
        refusals.explained, site, call, module, *args, **kwargs
    )
    repair.settle(site, training)
    if site.needs_watch or site.fp32_functions:
        seen.fast.clear()
        _fast.pop(id(module), None)
    elif again is None and training in site.settled:
        seen.fast.add((training, on))
        if on:
            forget = weakref.ref(module, functools.partial(_fast.pop, id(module)))
            _fast.setdefault(id(module), {})[training] = forget
    return result


def _seen_of(module: nn.Module) -> _Seen:
    if id(forward_pre_hooks(module)) not in _seen:
        for name, each in module.named_modules(prefix=type(module).__name__):
            hooks = forward_pre_hooks(each)
            if (key := id(hooks)) not in _seen:
                forget = weakref.ref(hooks, functools.partial(_seen.pop, key))
                _seen[key] = _Seen(Site(name, type(each).__name__, Opener.MODULE), forget)
    return _seen[id(forward_pre_hooks(module))]
