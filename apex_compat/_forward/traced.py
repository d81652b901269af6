"""A wrapper's casts in a form that torch.compile can trace. Nothing is watched or repaired here."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from apex_compat._forward import boundary, layers, state
from apex_compat._forward.layers import Layer

if TYPE_CHECKING:
    from apex_compat._forward.wrapper import CastForward


def call(wrapper: CastForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    thread = state.local.state
    outer, half = thread.region, wrapper.policy.half_dtype
    inputs = boundary.input_cast(wrapper)
    if inputs is not None:
        args, kwargs = inputs.arguments(args, kwargs)
    opens = boundary.opens_region(wrapper, outer)
    device_type = boundary.device_type(wrapper, args, kwargs)
    if opens:
        # Only here is anything assigned, since a checkpointed block may have no side effects.
        thread.region = state.Region(device_type, half)
        try:
            with torch.autocast(device_type, half, cache_enabled=False):
                result = _layer(wrapper, device_type, args, kwargs)
        finally:
            thread.region = outer
    elif wrapper.keep_fp32:
        with torch.autocast(device_type, enabled=False):
            result = _layer(wrapper, device_type, args, kwargs)
    else:
        result = _layer(wrapper, device_type, args, kwargs)
    return boundary.cast_output(wrapper, result, opens)


def _layer(
    wrapper: CastForward, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if wrapper.layer is Layer.RECURRENT:
        args, kwargs = layers.recurrent_arguments(wrapper.module, args, kwargs)
    elif wrapper.layer is Layer.PLAIN and not torch.is_autocast_enabled(device_type):
        at_o2 = wrapper.policy.autocast_dtype is None and not wrapper.keep_fp32
        if at_o2 and layers.needs_autocast(wrapper.module, args):
            with torch.autocast(device_type, wrapper.policy.half_dtype, cache_enabled=False):
                return wrapper.run(*args, **kwargs)
        args = layers.matched_operands(wrapper.module, args)
    return wrapper.run(*args, **kwargs)
