"""What is cast on the way into a module and out of it."""

from typing import Any

import torch
from torch import nn

from apex_compat._forward.casts import Call, Casts
from apex_compat._scope import nested
from apex_compat._scope.state import Region
from apex_compat._torch_private import own_children, own_parameters


def opens_region(casts: Casts, region: Region) -> bool:
    """Whether this call is the one that turns autocast on."""
    wanted = casts.policy.autocast_dtype is not None and not casts.keep_fp32
    return wanted and region.dtype is None and not region.paused


def input_cast(casts: Casts) -> nested.Mapper | None:
    if casts.keep_fp32:
        return nested.Mapper(nested.widen)
    if casts.root and casts.policy.model_dtype is not None:
        return nested.floats_to(casts.policy.model_dtype)
    return None


def cast_output(casts: Casts, result: Any, opened_region: bool) -> Any:
    """The call that turned autocast on returns fp32, so that losses and metrics need no casts."""
    if casts.root and casts.policy.output_dtype is not None:
        return nested.floats_to(casts.policy.output_dtype)(result)
    return nested.Mapper(nested.widen)(result) if opened_region else result


def device_type(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The device type for autocast: an accelerator's, if an input or a weight is on one."""
    for arg in [*args, *kwargs.values()]:
        if isinstance(arg, torch.Tensor) and not (arg.is_cpu or arg.is_meta):
            return arg.device.type
    # A model may start on the CPU and go on to a GPU, so with a GPU all weights are searched.
    holder = call.casts.holder_of_weights(call.module)
    return _accelerator_of(holder, search=torch.cuda.is_initialized()) or "cpu"


def _accelerator_of(module: nn.Module, search: bool) -> str | None:
    """The first weight's device type, or with ``search`` the first that is an accelerator's.

    ``module.parameters()`` would take as long as a small layer.
    """
    for param in own_parameters(module).values():
        if param is not None and not (param.is_cpu or param.is_meta):
            return param.device.type  # type: ignore[no-any-return]
        if param is not None and not search:
            return "cpu"
    for child in own_children(module).values():
        if child is not None and (found := _accelerator_of(child, search)) is not None:
            return found
    return None
