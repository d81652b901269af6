"""What is cast on the way into a module and out of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from apex_compat._forward import nested
from apex_compat._forward.state import Region
from apex_compat._torch_private import own_children, own_parameters

if TYPE_CHECKING:
    from apex_compat._forward.wrapper import CastForward


def opens_region(wrapper: CastForward, region: Region) -> bool:
    """Whether this call is the one that turns autocast on."""
    wanted = wrapper.policy.autocast_dtype is not None and not wrapper.keep_fp32
    return wanted and region.dtype is None and not region.paused


def input_cast(wrapper: CastForward) -> nested.Mapper | None:
    if wrapper.keep_fp32:
        return nested.Mapper(nested.widen)
    if wrapper.root and wrapper.policy.model_dtype is not None:
        return nested.floats_to(wrapper.policy.model_dtype)
    return None


def cast_output(wrapper: CastForward, result: Any, opened_region: bool) -> Any:
    """What leaves autocast leaves it in fp32, so that losses and metrics need no casts."""
    if wrapper.root and wrapper.policy.output_dtype is not None:
        return nested.floats_to(wrapper.policy.output_dtype)(result)
    return nested.Mapper(nested.widen)(result) if opened_region else result


def device_type(wrapper: CastForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """An accelerator's if the inputs or the weights are on one."""
    for arg in [*args, *kwargs.values()]:
        if isinstance(arg, torch.Tensor) and not (arg.is_cpu or arg.is_meta):
            return arg.device.type
    # With a GPU at hand, the weights behind a first layer on the CPU may well be there.
    return _accelerator_of(wrapper.original, search=torch.cuda.is_initialized()) or "cpu"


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
