"""The calls that take more than passing on: outermost, first, and those that need a cast.

They run from the outside in: `outermost` or `nested`, then the boundary, watching, and `layer`.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from apex_compat import _torch_private
from apex_compat._forward import boundary, copies, layers, refusals, repair, state, traced
from apex_compat._forward.layers import Layer
from apex_compat._forward.nested import tensors_in
from apex_compat._forward.records import process
from apex_compat._forward.state import ThreadState
from apex_compat._forward.statistics import StatisticsGuard

if TYPE_CHECKING:
    from apex_compat._forward.wrapper import CastForward

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_MAX_KINDS_OF_CALL = 16
_forward_passes = itertools.count(1)


def outermost(wrapper: CastForward, thread: ThreadState, args: Args, kwargs: Kwargs) -> Any:
    """A call from outside any wrapped module."""
    if torch.compiler.is_compiling():  # torch.export, which runs this code on fake tensors
        return traced.call(wrapper, args, kwargs)
    record, training = wrapper.record, wrapper.module.training
    thread.forward_pass = next(_forward_passes)
    if thread.region.dtype is not None:  # amp.autocast or amp.init may span many steps
        torch.clear_autocast_cache()
    if not _torch_private.in_backward():
        record.called_directly = True
        if wrapper.original is wrapper.module:
            before_forward_pass(wrapper)
    elif record.nested_in is not None and not record.called_directly:
        # Recomputed from somewhere that replay does not see, such as a tensor hook.
        with state.entered(record.nested_in):
            return _at_boundary(wrapper, thread, training, args, kwargs)
    # Other arguments, such as labels, may well take another branch.
    kind: Hashable = (training, *map(type, args), *kwargs, *map(type, kwargs.values()))
    if len(record.settled) >= _MAX_KINDS_OF_CALL:
        kind = training
    half = thread.region.half or wrapper.policy.half_dtype is not None
    with state.amended(device_type=boundary.device_type(wrapper, args, kwargs), half=half):
        return _at_boundary(wrapper, thread, kind, args, kwargs)


def nested(wrapper: CastForward, thread: ThreadState, args: Args, kwargs: Kwargs) -> Any:
    """A call from another module, of a kind that has not been seen to be plain."""
    record, region, now = wrapper.record, thread.region, state.CastState.current()
    special = wrapper.root or wrapper.keep_fp32 or wrapper.layer is Layer.RECURRENT
    special |= region.watched and wrapper.layer is not None  # or else repair would come first
    wrapper.plain_in = None if special or boundary.opens_region(wrapper, region) else region
    in_island = region.dtype is not None and not region.paused and not now.autocast.enabled
    if not _torch_private.in_backward():
        record.nested_in = now._replace(region=region.but(watched=False))
        record.called_in_island |= in_island
    elif in_island and region.dtype is not None and not record.called_in_island:
        # The island is the recomputing library's. revlib, for one, turns CUDA's autocast off.
        with state.entered(state.casting(region.device_type, region.dtype)):
            return _at_boundary(wrapper, thread, wrapper.module.training, args, kwargs)
    return _at_boundary(wrapper, thread, wrapper.module.training, args, kwargs)


def layer(wrapper: CastForward, thread: ThreadState, args: Args, kwargs: Kwargs) -> Any:
    """Run the module's own ``forward``, on inputs that fit its weights."""
    module, record, region = wrapper.original, wrapper.record, thread.region
    if wrapper.layer is Layer.RECURRENT:
        args, kwargs = layers.recurrent_arguments(module, args, kwargs)
    if wrapper.layer is not None and region.dtype is not None:
        record.uses = record.uses + 1 if record.last_pass == thread.forward_pass else 1
        record.last_pass = thread.forward_pass
        if record.uses >= layers.SHARE_FROM_USE:
            return layers.call_sharing_weights(module, record, wrapper.run, args, kwargs)
    elif wrapper.layer is Layer.PLAIN and (half := wrapper.policy.half_dtype) is not None:
        wrapper.mismatched |= layers.mismatch(module, args)
        if not region.paused and layers.needs_autocast(module, args):
            with state.entered(state.casting(region.device_type, half)):
                return wrapper.run(*args, **kwargs)
        args = layers.matched_operands(module, args)
    return wrapper.run(*args, **kwargs)


def first_mismatch(wrapper: CastForward, error: Exception, args: Args) -> bool:
    """Whether one of torch's layers, whose inputs have fitted so far, needs a cast."""
    if wrapper.layer is not Layer.PLAIN or wrapper.mismatched or not refusals.is_refusal(error):
        return False
    return layers.is_built_in(wrapper.original) and layers.mismatch(wrapper.original, args)


def explain(wrapper: CastForward, error: Exception) -> None:
    """Say why a refusal that is leaving this module was not repaired."""
    if wrapper.policy.half_dtype is None or not refusals.is_refusal(error):
        return
    record = wrapper.record
    if refusals.repair_mode() == "off":
        reason = "APEX_COMPAT_REPAIR=0 has turned repair off."
    elif state.local.state.region.watched or not record.settled:
        reason = "It could not be run again in fp32."
    else:
        reason = (
            "Only a module's first calls are watched for that, and they did not reach this op. "
            "APEX_COMPAT_REPAIR=always watches them all."
        )
        record.watch_from_now_on()
    refusals.explain(error, record, reason)


def before_forward_pass(wrapper: CastForward) -> None:
    """Bring the weights up to date, and guard the running statistics."""
    if wrapper.policy.half_dtype is None or torch.jit.is_tracing():
        return
    if process.before_call is not None and wrapper.policy.master_weights:
        if wrapper.weight_ids is None:
            wrapper.weight_ids = list(map(id, wrapper.module.parameters()))
        process.before_call(wrapper.weight_ids)
    copies.before_call(wrapper.module)
    if wrapper.statistics is None:
        wrapper.statistics = StatisticsGuard(wrapper.module)
    wrapper.statistics.before_call()


def _at_boundary(
    wrapper: CastForward, thread: ThreadState, kind: Hashable, args: Args, kwargs: Kwargs
) -> Any:
    inputs = boundary.input_cast(wrapper)
    if inputs is not None:
        args, kwargs = inputs.arguments(args, kwargs)
    opens, half = boundary.opens_region(wrapper, thread.region), wrapper.policy.autocast_dtype
    if wrapper.keep_fp32:
        with state.island():
            result = _watched_at_first(wrapper, thread, kind, args, kwargs)
    elif opens and half is not None:
        with state.entered(state.casting(thread.region.device_type, half)):
            result = _watched_at_first(wrapper, thread, kind, args, kwargs)
    else:
        result = _watched_at_first(wrapper, thread, kind, args, kwargs)
    if inputs is not None:
        inputs.write_back()
    return boundary.cast_output(wrapper, result, opens)


def _watched_at_first(
    wrapper: CastForward, thread: ThreadState, kind: Hashable, args: Args, kwargs: Kwargs
) -> Any:
    record = wrapper.record
    if kind in record.settled or wrapper.policy.half_dtype is None:
        return layer(wrapper, thread, args, kwargs)
    with repair.watching():
        result = layer(wrapper, thread, args, kwargs)
    if not record.output_dtypes or not record.needs_watch:
        record.output_dtypes.update(t.dtype for t in tensors_in(result) if t.is_floating_point())
    if not (record.needs_watch or torch.jit.is_tracing() or refusals.repair_mode() == "always"):
        record.settled.add(kind)
    return result
