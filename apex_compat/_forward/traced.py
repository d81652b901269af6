"""A wrapper's casts in a form that torch.compile can trace. Nothing is watched or repaired here."""

from typing import Any

import torch

from apex_compat._forward import boundary, layers
from apex_compat._forward.casts import Call
from apex_compat._forward.layers import Layer
from apex_compat._scope import state


def run(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    casts, thread = call.casts, state.local.state
    outer, half = thread.region, casts.policy.half_dtype
    inputs = boundary.input_cast(casts)
    if inputs is not None:
        args, kwargs = inputs.arguments(args, kwargs)
    opens = boundary.opens_region(casts, outer)
    device_type = boundary.device_type(call, args, kwargs)
    if opens:
        # Only this branch writes the thread's state: compiled checkpoints allow no side effects.
        thread.region = state.Region(device_type, half)
        try:
            with torch.autocast(device_type, half, cache_enabled=False):
                result = _layer(call, device_type, args, kwargs)
        finally:
            thread.region = outer
    elif casts.keep_fp32:
        with torch.autocast(device_type, enabled=False):
            result = _layer(call, device_type, args, kwargs)
    else:
        result = _layer(call, device_type, args, kwargs)
    return boundary.cast_output(casts, result, opens)


def _layer(call: Call, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    casts = call.casts
    if casts.layer is Layer.RECURRENT:
        args, kwargs = layers.recurrent_arguments(call.module, args, kwargs)
    elif casts.layer is Layer.PLAIN and not torch.is_autocast_enabled(device_type):
        at_o2 = casts.policy.autocast_dtype is None and not casts.keep_fp32
        if at_o2 and layers.needs_autocast(call.module, args):
            with torch.autocast(device_type, casts.policy.half_dtype, cache_enabled=False):
                return call.run(args, kwargs)
        args = layers.matched_operands(call.module, args)
    return call.run(args, kwargs)
