"""The methods that an optimizer gets under amp."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from apex_compat import _torch_private
from apex_compat._forward import state
from apex_compat._forward.statistics import check_statistics
from apex_compat._update import checkpoint
from apex_compat._update.accumulator import Loss
from apex_compat._update.guard import GuardedOptimizer
from apex_compat._update.stepper import Stepper
from apex_compat.amp._amp_state import _amp_state

Method = Callable[..., Any]


def public(optimizer: Any, stepper: Stepper) -> dict[str, Method]:
    """Our versions of its methods. Called from within one another, they just pass the call on."""
    params = stepper.params
    guarded = _obeys_guard(optimizer)
    # Without torch's wrapper, which only serves hooks and the profiler.
    bare_step = functools.partial(inspect.unwrap(type(optimizer).step), optimizer)

    def step(run: Method, *args: Any, **kwargs: Any) -> Any:
        setattr(optimizer, _torch_private.STEP_WAS_CALLED, True)
        check_statistics()
        if args and callable(args[0]):
            return stepper.step_with_closure(lambda c: run(c, *args[1:], **kwargs), args[0])
        if kwargs.get("closure") is not None:
            closure = kwargs.pop("closure")
            return stepper.step_with_closure(lambda c: run(*args, closure=c, **kwargs), closure)
        with state.paused():
            if args or kwargs:  # they may bring gradients of their own
                params.shortcut.end()
            if not guarded:
                return stepper.step(lambda: run(*args, **kwargs))
            if not (_torch_private.has_step_hooks(optimizer) or _torch_private.profiling()):
                run = bare_step
            return stepper.guarded_step(optimizer, lambda: run(*args, **kwargs))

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
    for method in (step, zero_grad, state_dict, load_state_dict, add_param_group):
        ours[method.__name__] = method
    present = (name for name in ours if hasattr(optimizer, name))
    return {name: _bound(optimizer, stepper, name, ours[name]) for name in present}


def _bound(optimizer: Any, stepper: Stepper, name: str, ours: Method) -> Method:
    """A real bound method with the original's attributes: LR schedulers rely on both."""
    run = getattr(optimizer, name)

    @functools.wraps(getattr(run, "__func__", run))
    def method(_: Any, *args: Any, **kwargs: Any) -> Any:
        if stepper.busy and name != "zero_grad":  # which a closure calls during a step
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
    step, on_instance = type(optimizer).step, vars(optimizer).get("step")
    if on_instance is not None:
        by_scheduler = hasattr(on_instance, _torch_private.STEP_IS_TRACKED)
        cells = getattr(on_instance, "__closure__", None) or ()
        if not (by_scheduler and any(cell.cell_contents is step for cell in cells)):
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


def private(stepper: Stepper) -> dict[str, Method]:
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
