"""Putting an optimizer under amp. It keeps its class and identity; methods go on the instance."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from apex_compat import _patches, _torch_private
from apex_compat._forward import state
from apex_compat._forward.statistics import check_statistics
from apex_compat._policy import Policy
from apex_compat._update import checkpoint, masters
from apex_compat._update.accumulator import Loss
from apex_compat._update.guard import GuardedOptimizer
from apex_compat._update.parameters import cast_state, flat_params
from apex_compat._update.stepper import Stepper
from apex_compat.amp import _advice
from apex_compat.amp._amp_state import _amp_state
from apex_compat.amp._stash import Stash

#: In an optimizer's __dict__: what each name that we set held before, or None.
_REPLACED = "_amp_replaced"
_MAX_WRAPPERS = 8

Method = Callable[..., Any]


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

    def load(run: Method, optimizer: Any, args: Any, kwargs: Any) -> Any:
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
            _torch_private.note_step_called(holder)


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
            new = {"_amp_stash": stash, **_methods(layer, stash.stepper), **_private(stash.stepper)}
            vars(layer).update(new, **{_REPLACED: {name: vars(layer).get(name) for name in new}})
    return stash.stepper  # type: ignore[no-any-return]


def _methods(optimizer: Any, stepper: Stepper) -> dict[str, Method]:
    """Our versions of its methods. Called from within one another, they just pass the call on."""
    params = stepper.params
    guarded = _obeys_guard(optimizer)
    # Without torch's wrapper, which only serves hooks and the profiler.
    bare_step = functools.partial(inspect.unwrap(type(optimizer).step), optimizer)

    def step(run: Method, *args: Any, **kwargs: Any) -> Any:
        _torch_private.note_step_called(optimizer)
        check_statistics()
        if args and callable(args[0]):
            return stepper.step_with_closure(lambda c: run(c, *args[1:], **kwargs), args[0])
        if kwargs.get("closure") is not None:
            closure = kwargs.pop("closure")
            return stepper.step_with_closure(lambda c: run(*args, closure=c, **kwargs), closure)
        with state.paused():
            if args or kwargs:  # they may bring gradients of their own
                params.shortcut.end()
            if guarded and not _torch_private.has_step_hooks(optimizer):
                run = run if _torch_private.profiling() else bare_step
            if guarded:
                return stepper.guarded_step(optimizer, lambda: run(*args, **kwargs))
            return stepper.step(lambda: run(*args, **kwargs))

    def zero_grad(run: Method, *args: Any, **kwargs: Any) -> None:
        if params.use_masters:
            stepper.zero_grad(args[0] if args else next(iter(kwargs.values()), None))
        else:
            run(*args, **kwargs)
            stepper.gradients.reset()

    def state_dict(run: Method, *args: Any, **kwargs: Any) -> Any:
        return checkpoint.state_dict(params, lambda: _alone(stepper, run, *args, **kwargs))

    def load_state_dict(run: Method, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        load = functools.partial(_alone, stepper, run)
        return checkpoint.load_state_dict(params, state_dict, lambda s: load(s, *args, **kwargs))

    def add_param_group(run: Method, *args: Any, **kwargs: Any) -> None:
        params.add_group(lambda: _alone(stepper, run, *args, **kwargs))

    def own_method(run: Method, *args: Any, **kwargs: Any) -> Any:
        return stepper.own_method(lambda: run(*args, **kwargs))

    ours: dict[str, Method] = dict.fromkeys(_own_methods(optimizer), own_method)
    ours.update(
        {f.__name__: f for f in (step, zero_grad, state_dict, load_state_dict, add_param_group)}
    )
    return {
        name: _bound(
            optimizer, stepper, getattr(optimizer, name), method, always=name == "zero_grad"
        )
        for name, method in ours.items()
        if hasattr(optimizer, name)
    }


def _bound(optimizer: Any, stepper: Stepper, run: Method, ours: Method, always: bool) -> Method:
    """A real bound method with the original's attributes: LR schedulers rely on both."""

    @functools.wraps(getattr(run, "__func__", run))
    def method(_: Any, *args: Any, **kwargs: Any) -> Any:
        if stepper.busy and not always:
            return run(*args, **kwargs)
        return ours(run, *args, **kwargs)

    return types.MethodType(method, optimizer)


def _alone(stepper: Stepper, run: Method, *args: Any, **kwargs: Any) -> Any:
    with stepper.occupied():
        return run(*args, **kwargs)


def _obeys_guard(optimizer: Any) -> bool:
    """Whether the class that defines ``step`` promises it, and only a scheduler has wrapped it."""
    if not isinstance(optimizer, GuardedOptimizer):
        return False
    step = type(optimizer).step
    if inspect.unwrap(getattr(optimizer.step, "__func__", optimizer.step)) is not inspect.unwrap(
        step
    ):
        return False
    # torch copies `step` into each subclass that it instantiates, so look for the first definition.
    definers = [
        cls
        for cls in type(optimizer).__mro__
        if "step" in vars(cls) and inspect.unwrap(vars(cls)["step"]) is inspect.unwrap(step)
    ]
    return bool(vars(definers[-1]).get("obeys_guard"))


def _own_methods(optimizer: Any) -> list[str]:
    """The public methods that a class from outside torch and this package adds."""
    return [
        name
        for cls in type(optimizer).__mro__
        if not cls.__module__.startswith(("torch.", "apex_compat."))
        for name, value in vars(cls).items()
        if inspect.isfunction(value)
        and not name.startswith("_")
        and not hasattr(torch.optim.Optimizer, name)
    ]


def _private(stepper: Stepper) -> dict[str, Method]:
    """The private methods that apex gave optimizers."""

    def prepare_backward() -> None:
        scaler = _amp_state.loss_scalers[0]
        stepper.gradients.begin_pass(Loss.now(0, scaler), scaler.value, None)
        stepper.gradients.in_block = False

    def post_backward(scaler: Any) -> None:
        stepper.gradients.end_pass(scaler.overflow if scaler.dynamic else None, scaler.value)

    return {
        "_amp_lazy_init": stepper.params.refresh,
        "_lazy_init_maybe_master_weights": stepper.params.refresh,
        "_master_params_to_model_params": stepper.params.push,
        "_prepare_amp_backward": prepare_backward,
        "_post_amp_backward": post_backward,
    }
