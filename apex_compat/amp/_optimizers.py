"""Putting an optimizer under amp. It keeps its class and identity; methods go on the instance."""

import dataclasses
import functools
from typing import Any

import torch

from apex_compat import _patches, _torch_private, _torch_support
from apex_compat._policy import Policy
from apex_compat._update import checkpoint, masters
from apex_compat._update.guard import GuardedOptimizer
from apex_compat._update.parameters import cast_state, flat_params
from apex_compat._update.stepper import Stepper
from apex_compat.amp import _advice, _methods
from apex_compat.amp._amp_state import _amp_state
from apex_compat.amp._stash import Stash

#: In an optimizer's __dict__: what each name that we set held before, or None.
_REPLACED = "_amp_replaced"
_MAX_WRAPPERS = 8


def layers_of(optimizer: Any) -> list[Any]:
    """The optimizers that this one wraps, innermost first, then itself. Empty if it is none."""
    layers: list[Any] = []
    for _ in range(_MAX_WRAPPERS):
        if _is_optimizer(optimizer):
            layers.insert(0, optimizer)
        inner = [
            value
            for value in getattr(optimizer, "__dict__", {}).values()
            if _is_optimizer(value) and (not layers or _same_params(value, layers[0]))
        ]
        if not inner or any(inner[0] is layer for layer in layers):
            break
        optimizer = inner[0]
    return layers


def check(optimizer: Any) -> None:
    if hasattr(type(optimizer), "backward") and "FP16_Optimizer" in type(optimizer).__name__:
        raise RuntimeError(
            "An FP16_Optimizer keeps master weights and a loss scale of its own, so it cannot be "
            "used with amp. Pass the optimizer that it wraps, and drop the FP16_Optimizer."
        )
    if not layers_of(optimizer):
        raise TypeError(
            "optimizers must be an optimizer or a list of them, but got "
            f"{type(optimizer).__name__}. An optimizer has `param_groups` and `step`."
        )
    _torch_support.optimizers.require()
    _torch_support.scheduler_marks.available()


def stepper_of(optimizer: Any) -> Stepper:
    """Its stepper. An optimizer or a wrapper that ``initialize`` never saw is adopted now."""
    attributes = getattr(optimizer, "__dict__", {})
    if _REPLACED in attributes:
        return attributes["_amp_stash"].stepper  # type: ignore[no-any-return]
    check(optimizer)
    layers = layers_of(optimizer)
    wanted = masters.expected(flat_params(layers[0]))
    return _adopt(layers, dataclasses.replace(_amp_state.policy, master_weights=wanted))


def adopt_on_loading() -> None:
    """torch would round the state of an optimizer that is built and loaded after ``initialize``."""

    def load(run: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if _REPLACED in vars(optimizer) or not masters.expected(flat_params(optimizer)):
            return run(*args, **kwargs)
        params = stepper_of(optimizer).params
        saved = args[0] if args else kwargs["state_dict"]
        return checkpoint.load_state_dict(params, saved, run)

    _patches.wrap(torch.optim.Optimizer, "load_state_dict", load)


def prepare(optimizer: Any, policy: Policy) -> None:
    """Adopt an optimizer for ``initialize``, which has just cast its parameters."""
    layers = layers_of(optimizer)
    stepper = _adopt(layers, policy)
    stepper.params.use_masters = policy.master_weights
    stepper.checked = policy.loss_scale == "dynamic"
    if stepper.params.ready:
        stepper.params.rebuild()
    if not policy.master_weights and not isinstance(layers[0], GuardedOptimizer):
        _advice.check_eps(layers[0])
        if policy.model_dtype is not None:
            for param, entry in getattr(layers[0], "state", {}).items():
                if isinstance(param, torch.Tensor):
                    cast_state(entry, param.dtype)


def release(optimizer: Any) -> None:
    """Give the optimizer back its own methods, and the model's parameters."""
    stash = next(
        (vars(o)["_amp_stash"] for o in layers_of(optimizer) if _REPLACED in vars(o)), None
    )
    if stash is None:
        return
    params = stash.stepper.params
    params.use_masters = False
    params.rebuild()
    for param in params.own:
        cast_state(getattr(params.holders[0], "state", {}).get(param), param.dtype)
    _amp_state.steppers.discard(stash.stepper)
    for holder in params.holders:
        scheduled = hasattr(holder.step, _torch_private.STEP_IS_TRACKED)
        for name, earlier in vars(holder).pop(_REPLACED).items():
            del vars(holder)[name]
            if earlier is not None:
                vars(holder)[name] = earlier
        if scheduled and not hasattr(holder.step, _torch_private.STEP_IS_TRACKED):
            # A scheduler that was built under amp warns unless it finds its mark on `step`.
            holder.step = functools.partial(holder.step)
            setattr(holder.step, _torch_private.STEP_IS_TRACKED, True)
            setattr(holder, _torch_private.STEP_WAS_CALLED, True)


def _is_optimizer(value: Any) -> bool:
    if isinstance(value, (torch.nn.Module, type)):
        return False
    return hasattr(type(value), "step") and hasattr(value, "param_groups")


def _same_params(one: Any, other: Any) -> bool:
    return list(map(id, flat_params(one))) == list(map(id, flat_params(other)))


def _adopt(layers: list[Any], policy: Policy) -> Stepper:
    known = [vars(layer)["_amp_stash"] for layer in layers if _REPLACED in vars(layer)]
    if known:
        stash = known[0]
    else:
        checked = policy.loss_scale == "dynamic"
        stash = Stash(
            Stepper(policy.master_weights, checked, _amp_state.journal, _amp_state.steppers)
        )
        _amp_state.steppers.add(stash.stepper)
    for layer in layers:
        if _REPLACED not in vars(layer):
            stash.stepper.params.holders.append(layer)
            new = {"_amp_stash": stash, **_methods.public(layer, stash.stepper)}
            new.update(_methods.private(stash.stepper))
            vars(layer).update(new, **{_REPLACED: {name: vars(layer).get(name) for name in new}})
    return stash.stepper  # type: ignore[no-any-return]
