"""A call of a wrapped module's ``forward``.

`forward` is the fast path. A slow call goes through `_outermost` or `_nested`, which open a scope,
then `_at_boundary`, which casts inputs and outputs, then `_watched_at_first` and `_layer`.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from apex_compat import _torch_private
from apex_compat._forward import boundary, copies, layers, traced
from apex_compat._forward.casts import Call, Casts, casts_of
from apex_compat._forward.layers import Layer
from apex_compat._forward.process import process
from apex_compat._forward.statistics import StatisticsGuard
from apex_compat._scope import blocks, refusals, repair, scope_key, state
from apex_compat._scope.nested import tensors_in
from apex_compat._scope.sites import Opener
from apex_compat._scope.state import Scope, local
from apex_compat._torch_private import any_autocast_enabled

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

#: On a DataParallel replica: whether the thread that made it was inside ``disable_casts``.
PAUSED = "_amp_paused"
_WRAPPER = Opener.WRAPPER
#: Once a model has settled this many calls, only train or eval mode tells a new call apart.
_MAX_ARGUMENT_KEYS = 16
_forward_passes = itertools.count(1)


def forward(
    casts: Casts, function: Callable[..., Any], module: nn.Module, args: Args, kwargs: Kwargs
) -> Any:
    """Nearly every call stays in this function, so it is written for speed."""
    if function is not casts.forward:
        return function(module, *args, **kwargs)
    if is_dynamo_compiling():
        return traced.run(Call(casts, module, function), args, kwargs)
    thread, site = local.state, casts.site
    caller, region = thread.site, thread.region
    thread.effects += 1
    if caller is None or caller.opener is not _WRAPPER:
        return _outermost(Call(casts, module, function), args, kwargs)
    if region is not casts.fast_region or module.training not in site.settled:
        return _nested(Call(casts, module, function), args, kwargs)
    needs_layer, autocast = casts.mismatched, region.dtype is not None
    if autocast:
        if not any_autocast_enabled():
            return _nested(Call(casts, module, function), args, kwargs)
        needs_layer = casts.last_pass == thread.forward_pass
        if not needs_layer:
            casts.last_pass, casts.uses = thread.forward_pass, 1
    try:
        thread.site = site
        if needs_layer:
            return _layer(Call(casts, module, function), args, kwargs)
        if len(args) == 1 and not kwargs:  # the interpreter runs a call without * far faster
            is_norm = type(module) in process.ruled_norms
            if is_norm and (autocast or layers.fits_norm(module, args[0])):
                return _without_rules(function, module, args[0])
            return function(module, args[0])
        return function(module, *args, **kwargs)
    except refusals.ERRORS as error:
        if _first_mismatch(casts, module, error, args):
            return _layer(Call(casts, module, function), args, kwargs)
        refusals.explain(error, site)
        raise
    finally:
        thread.site = caller


def _without_rules(function: Callable[..., Any], module: nn.Module, x: torch.Tensor) -> Any:
    try:
        scope_key.turn(False)
        return function(module, x)
    finally:
        scope_key.turn(local.state.region.in_amp)


def before_forward_pass(casts: Casts, module: nn.Module) -> None:
    """Bring the weights up to date, and guard the running statistics."""
    if casts.policy.half_dtype is None or torch.jit.is_tracing():
        return
    if casts.original() is None:  # a shallow copy that has outlived its original
        for each in module.modules():
            if (theirs := casts_of(each)) is not None and theirs.original() is None:
                theirs.belong_to(each)
    original = casts.original()
    assert original is not None
    if process.before_call is not None and casts.policy.master_weights:
        if casts.weight_ids is None:
            casts.weight_ids = list(map(id, original.parameters()))
        process.before_call(casts.weight_ids)
    copies.before_call(original)
    if casts.statistics is None:
        casts.statistics = StatisticsGuard(original)
    casts.statistics.before_call()


def watch_what_follows(casts: Casts) -> None:
    """At O1, watch the script's next ops: half tensors may leave a model through a hook."""
    if casts.policy.autocast_dtype is not None and not _torch_private.in_backward():
        blocks.watch_script()


def _outermost(call: Call, args: Args, kwargs: Kwargs) -> Any:
    """A call from outside any wrapped module."""
    if torch.compiler.is_compiling():  # torch.export, which runs this code on fake tensors
        return traced.run(call, args, kwargs)
    casts, thread = call.casts, local.state
    thread.forward_pass = next(_forward_passes)
    if thread.region.watcher is not None:
        blocks.count_module_call()
    if thread.region.dtype is not None:  # amp.autocast or amp.init may span many steps
        torch.clear_autocast_cache()
    if casts.policy.half_dtype is None:  # O0 casts its inputs and outputs, and opens no scope
        return _at_boundary(call, None, args, kwargs)
    if casts.nested_in and not casts.called_directly and _torch_private.in_backward():
        # Replay missed this recomputation, as in a tensor hook. Use the scope of its forward call.
        return casts.nested_in.run(_at_boundary, call, call.module.training, args, kwargs)
    probing = process.probe is not None and process.probe.finding is None
    scope = blocks.scope_at(casts.site).but(
        in_amp=True, in_user_autocast=False, replay=None, probing=probing
    )
    replica = vars(call.module).get(PAUSED)
    result = (scope.paused() if replica else scope).run(
        _begin_pass, call, replica is not None, args, kwargs
    )
    if replica is None:
        watch_what_follows(casts)
    return result


def _begin_pass(call: Call, is_replica: bool, args: Args, kwargs: Kwargs) -> Any:
    casts, thread, training = call.casts, local.state, call.module.training
    if not _torch_private.in_backward():
        casts.called_directly = True
        if not is_replica:
            before_forward_pass(casts, call.module)
    # The region needs no restoring here: `_outermost` does that when its scope ends.
    thread.region = thread.region.but(device_type=boundary.device_type(call, args, kwargs))
    # A call with other arguments, such as labels, may take another branch, so it is watched too.
    call_key: Hashable = (training, *map(type, args), *kwargs, *map(type, kwargs.values()))
    if len(casts.site.settled) >= _MAX_ARGUMENT_KEYS:
        call_key = training
    return _at_boundary(call, call_key, args, kwargs)


def _nested(call: Call, args: Args, kwargs: Kwargs) -> Any:
    """A call from another module that may need a cast, a scope of its own, or watching."""
    casts, region = call.casts, local.state.region
    if casts.policy.half_dtype is None:
        return _at_boundary(call, None, args, kwargs)
    scope, now = Scope(casts.site, region), state.Autocast.current(region.device_type)
    special = casts.root or casts.keep_fp32 or casts.layer is Layer.RECURRENT or region.probing
    # A watched layer must have its inputs cast before repair takes their dtypes for a refusal.
    special |= region.watcher is not None and casts.layer is not None
    casts.fast_region = None if special or boundary.opens_region(casts, region) else region
    in_island = region.dtype is not None and not region.paused and not now.enabled
    if not _torch_private.in_backward():
        casts.nested_in = Scope(casts.site, region.but(watcher=None), now)
        casts.called_in_island |= in_island
    elif in_island and region.dtype is not None and not casts.called_in_island:
        # Autocast was on in forward, so the recomputing library has turned it off, as revlib does.
        scope = scope.casting(region.dtype)
    return scope.run(_at_boundary, call, call.module.training, args, kwargs)


def _at_boundary(call: Call, call_key: Hashable, args: Args, kwargs: Kwargs) -> Any:
    casts, scope = call.casts, state.here()
    inputs = boundary.input_cast(casts)
    if inputs is not None:
        args, kwargs = inputs.arguments(args, kwargs)
    opens, half = boundary.opens_region(casts, scope.region), casts.policy.autocast_dtype
    if casts.keep_fp32:
        result = scope.island().run(_watched_at_first, call, call_key, args, kwargs)
    elif opens and half is not None:
        result = scope.casting(half).run(_watched_at_first, call, call_key, args, kwargs)
    else:
        result = _watched_at_first(call, call_key, args, kwargs)
    if scope.region.probing and process.probe is not None:
        process.probe.look(call.module, casts.site, (args, kwargs), result)
    if inputs is not None:
        inputs.write_back()
    return boundary.cast_output(casts, result, opens)


def _watched_at_first(call: Call, call_key: Hashable, args: Args, kwargs: Kwargs) -> Any:
    site = call.casts.site
    if call.casts.policy.half_dtype is None:
        return _layer(call, args, kwargs)
    if call_key in site.settled:
        return refusals.explained(site, _layer, call, args, kwargs)
    result = repair.watched(state.here()).run(refusals.explained, site, _layer, call, args, kwargs)
    if not site.output_dtypes or not site.needs_watch:
        site.output_dtypes.update(t.dtype for t in tensors_in(result) if t.is_floating_point())
    repair.settle(site, call_key)
    return result


def _layer(call: Call, args: Args, kwargs: Kwargs) -> Any:
    """Run the module's own ``forward``, on inputs that fit its weights."""
    casts, thread = call.casts, local.state
    if casts.layer is None:
        return call.run(args, kwargs)
    module, region = casts.holder_of_weights(call.module), thread.region
    if casts.layer is Layer.RECURRENT:
        args, kwargs = layers.recurrent_arguments(module, args, kwargs)
    if region.dtype is not None:
        casts.uses = casts.uses + 1 if casts.last_pass == thread.forward_pass else 1
        casts.last_pass = thread.forward_pass
        if casts.uses >= layers.SHARE_FROM_USE:
            return _sharing_weights(call, module, args, kwargs)
    elif casts.layer is Layer.PLAIN and (half := casts.policy.half_dtype) is not None:
        casts.mismatched |= layers.mismatch(module, args)
        if not region.paused and layers.needs_autocast(module, args):
            return state.here().casting(half).run(call.run, args, kwargs)
        args = layers.matched_operands(module, args)
    return call.run(args, kwargs)


def _sharing_weights(call: Call, weights: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """Run a layer that is being used in a loop, with autocast's weight cache on.

    Without it, a decoder of 500 steps would keep 500 half copies of its weights for backward.
    """
    if not torch.is_grad_enabled() or torch.is_autocast_cache_enabled():
        return call.run(args, kwargs)
    casts, version = call.casts, sum(map(_torch_private.version, weights.parameters(recurse=False)))
    if casts.uses > layers.SHARE_FROM_USE and version != casts.weights_version:
        torch.clear_autocast_cache()
    casts.weights_version = version
    args, kwargs = layers.hidden_from_the_cache((args, kwargs))
    try:
        torch.set_autocast_cache_enabled(True)
        return call.run(args, kwargs)
    finally:
        torch.set_autocast_cache_enabled(False)


def _first_mismatch(casts: Casts, module: nn.Module, error: Exception, args: Args) -> bool:
    """Whether one of torch's layers, whose inputs have fitted so far, needs a cast."""
    if casts.layer is not Layer.PLAIN or casts.mismatched or not refusals.is_refusal(error):
        return False
    return layers.is_built_in(module) and layers.mismatch(casts.holder_of_weights(module), args)
