"""The methods that an optimizer gets under amp."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from apex_compat import _torch_private
from apex_compat._forward.statistics import check_statistics
from apex_compat._scope import state
from apex_compat._update import checkpoint, steps
from apex_compat._update.guard import TAKE_FOUND_INF, GuardedOptimizer, obeys_guard
from apex_compat._update.scale import ScaleSnapshot
from apex_compat._update.stepper import Stepper
from apex_compat.amp._amp_state import _amp_state

Method = Callable[..., Any]


class Methods:
    """Our versions of the methods of an optimizer and of its wrappers.

    Each gets the original method as ``run``. A nested call, as from a wrapper's ``step`` to the
    inner optimizer's, goes straight to the original, so that amp's work is done only once.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._running = False

    def for_optimizer(self, optimizer: Any) -> dict[str, Method]:
        """The methods to set on an optimizer, or on a wrapper around one."""
        ours: dict[str, Method] = dict.fromkeys(_custom_methods(optimizer), self._custom)
        ours |= {
            "step": functools.partial(self._step, optimizer, _may_skip_by_itself(optimizer)),
            "zero_grad": self._zero_grad,
            "state_dict": self._state_dict,
            "load_state_dict": self._load_state_dict,
            "add_param_group": self._add_param_group,
        }
        present = (name for name in ours if hasattr(optimizer, name))
        bound = {name: self._bound(optimizer, name, ours[name]) for name in present}
        return bound | self._private()

    def _bound(self, optimizer: Any, name: str, ours: Method) -> Method:
        """``ours`` as a bound method with the original's attributes. LR schedulers need both."""
        run = getattr(optimizer, name)
        ours = torch.compiler.disable(ours)  # our kernels cannot run on fake tensors
        nests = name == "zero_grad"  # a closure calls zero_grad inside step

        @functools.wraps(getattr(run, "__func__", run))
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            return (
                run(*args, **kwargs) if self._running and not nests else ours(run, *args, **kwargs)
            )

        return types.MethodType(method, optimizer)

    def _unpatched(self, run: Method, *args: Any, **kwargs: Any) -> Any:
        self._running = True
        try:
            return run(*args, **kwargs)
        finally:
            self._running = False

    def _step(self, optimizer: Any, may_skip: bool, run: Method, *args: Any, **kwargs: Any) -> Any:
        setattr(optimizer, _torch_private.STEP_WAS_CALLED, True)
        check_statistics()
        stepper, original = self._stepper, functools.partial(self._unpatched, run)
        _amp_state.advice.before_step(stepper)
        if args and callable(args[0]) and not isinstance(args[0], torch.nn.Module):
            return steps.step_with_closure(
                stepper, lambda c: original(c, *args[1:], **kwargs), args[0]
            )
        if (closure := kwargs.get("closure")) is not None:
            return steps.step_with_closure(
                stepper, lambda c: original(*args, **kwargs | {"closure": c}), closure
            )
        scope = state.here().paused().but(watcher=None)
        # The host must decide whether to skip if there are step hooks, which must not run in a
        # skipped step, or arguments, which may hold other gradients.
        on_device = may_skip and not (args or kwargs or _torch_private.has_step_hooks(optimizer))
        if on_device and isinstance(optimizer, GuardedOptimizer):
            return scope.run(steps.fused_step, stepper, optimizer, run)
        update = functools.partial(original, *args, **kwargs)
        return scope.run(steps.step, stepper, update, optimizer if on_device else None)

    def _zero_grad(self, run: Method, *args: Any, **kwargs: Any) -> None:
        if self._stepper.params.use_masters:
            steps.zero_grad(self._stepper, args[0] if args else next(iter(kwargs.values()), None))
        else:
            run(*args, **kwargs)
            self._stepper.zero_grad()

    def _state_dict(self, run: Method, *args: Any, **kwargs: Any) -> Any:
        return checkpoint.state_dict(
            self._stepper.params, lambda: self._unpatched(run, *args, **kwargs)
        )

    def _load_state_dict(self, run: Method, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return checkpoint.load_state_dict(
            self._stepper.params,
            state_dict,
            lambda saved: self._unpatched(run, saved, *args, **kwargs),
        )

    def _add_param_group(self, run: Method, *args: Any, **kwargs: Any) -> None:
        self._stepper.params.add_group(lambda: self._unpatched(run, *args, **kwargs))

    def _custom(self, run: Method, *args: Any, **kwargs: Any) -> Any:
        return steps.custom_method(self._stepper, lambda: run(*args, **kwargs))

    def _private(self) -> dict[str, Method]:
        """The private methods that apex gave optimizers."""
        stepper = self._stepper

        def prepare_backward() -> None:
            scaler = _amp_state.loss_scalers[0]
            stepper.begin(ScaleSnapshot(0, scaler, scaler.value))
            stepper.delay()

        def post_backward(scaler: Any) -> None:
            stepper.params.plain.scaled_pass_ends(mine=True)
            stepper.unscale_as(scaler.value, scaler.overflow if scaler.dynamic else None)

        return {
            "_amp_lazy_init": stepper.params.refresh,
            "_lazy_init_maybe_master_weights": stepper.params.refresh,
            "_master_params_to_model_params": lambda: stepper.params.pairs.write_weights(),
            "_prepare_amp_backward": prepare_backward,
            "_post_amp_backward": post_backward,
        }


def _may_skip_by_itself(optimizer: Any) -> bool:
    """Whether its ``step`` can skip on the device, and nothing but a scheduler has wrapped it."""
    own = vars(optimizer).get("step")
    unwrapped = own is None or hasattr(own, _torch_private.STEP_IS_TRACKED)
    return unwrapped and (type(optimizer) in TAKE_FOUND_INF or obeys_guard(type(optimizer)))


def _custom_methods(optimizer: Any) -> list[str]:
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
