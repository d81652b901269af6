"""Running an optimizer's own code between `Stepper.prepare_step` and `Stepper.end_step`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from apex_compat import _torch_private
from apex_compat._update import gradients
from apex_compat._update.guard import GuardedOptimizer, StepGuard, takes_found_inf
from apex_compat._update.parameters import Parameters
from apex_compat._update.states import Idle, Passes, Ready
from apex_compat._update.stepper import Stepper

#: How often an overflowing closure is evaluated again, each time at half the loss scale.
MAX_CLOSURE_RETRIES = 32


def step(stepper: Stepper, run: Callable[[], Any], bare: Any = None) -> Any:
    """Step an optimizer that is not ours. The host reads the flag, unless the device can skip.

    Args:
        bare: the optimizer, if ``run`` is torch's own ``step``, with no hooks or arguments.
    """
    passes, params = stepper.prepare_step().passes, stepper.params
    stepper.materialize()
    flags: Any = passes.stacked()
    if flags is not None and flags.is_cuda and bare is not None and takes_found_inf(bare):
        params.pairs.adopt_weight_edits()
        bare.found_inf = flags.amax().float()
        try:
            result = _update(params, run)
        finally:
            del bare.found_inf
    else:
        flags = params.pairs.adopt_weight_edits(flags)
        result = None if any(flags) else _update(params, run)
    stepper.end_step(passes, flags)
    return result


def fused_step(stepper: Stepper, optimizer: GuardedOptimizer, run: Callable[[], Any]) -> Any:
    """Step one of our optimizers, whose kernels obey the flag and write the half weights."""
    ready, params = stepper.prepare_step(), stepper.params
    params.pairs.adopt_weight_edits()
    flags = ready.passes.stacked()
    skip = flags if flags is None or len(flags) == 1 else flags.amax(0, keepdim=True)
    scaled = ready.unmaterialized
    half, scale = ({}, 1.0) if scaled is None else (scaled.half_gradients(), scaled.scale)
    guard = StepGuard(skip, params.model_weights if half else {}, half, scale)
    result = optimizer.run_guarded(guard, run)
    params.pairs.write_weights(done=half)  # after a skip too: the script may have edited masters
    stepper.end_step(ready.passes, flags)
    return result


class _Overflowed(Exception):
    """Raised by the closure to leave the optimizer's ``step`` before it updates anything."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


def step_with_closure(stepper: Stepper, run: Callable[[Any], Any], closure: Any) -> Any:
    """An overflow in the first evaluation skips the step. A later one is evaluated again."""
    params, before = stepper.params, stepper.state
    earlier = None if isinstance(before, Idle) else before.passes.identity
    passes, flags, calls = Passes(), [0], 0

    def evaluate() -> Any:
        nonlocal passes, flags, calls
        if calls or earlier is not None:  # the optimizer may have moved the masters
            params.pairs.show_master_edits()
        calls += 1
        for _ in range(MAX_CLOSURE_RETRIES):
            loss = closure()
            passes = stepper.prepare_step().passes
            stepper.materialize()
            flags = params.pairs.adopt_weight_edits(passes.stacked())
            if not any(flags):
                break
            # Evaluating again would lose the gradients that came before the closure's own.
            if calls == 1 and earlier in (None, passes.identity):
                raise _Overflowed(loss)
            zero_grad(stepper, set_to_none=True)
        flags = [0] * len(flags)  # after the last retry, the optimizer gets zeroed gradients
        return loss

    stepper.hand_out_masters()  # the optimizer may read gradients before it calls the closure
    params.pairs.adopt_weight_edits()
    if isinstance(before, Ready) and stepper.will_skip():
        # The optimizer may use the gradients before it calls the closure, so it must not run.
        with torch.enable_grad():
            result = closure()
        stepper.prepare_step()
        passes, flags = before.passes, before.passes.read()
    else:
        try:
            result = _update(params, lambda: run(evaluate))
        except _Overflowed as overflowed:
            result = overflowed.loss
    stepper.end_step(passes, flags)
    return result


def custom_method(stepper: Stepper, run: Callable[[], Any]) -> Any:
    """Run a method that a third party's optimizer adds. It may move the weights, as SAM's do."""
    params = stepper.params
    if not params.made and not gradients.any_gradient(params.held()):
        return run()
    stepper.hand_out_masters()
    if isinstance(stepper.state, Ready) and stepper.will_skip():
        gradients.zero(params.held())  # a custom method cannot be skipped: give it zero gradients
    may_step = gradients.any_gradient(params.pairs.masters)
    try:
        with params.pairs.edits_adopted_if_used() if may_step else contextlib.nullcontext():
            return run()
    finally:
        params.pairs.show_master_edits()


def zero_grad(stepper: Stepper, set_to_none: bool | None) -> None:
    """With masters. By default fp32 parameters get zeros and masters get None, as in apex."""
    params = stepper.params
    params.refresh(layouts=params.has_frozen)  # a weight that was unfrozen gets None, not zeros
    (gradients.zero if set_to_none is False else gradients.clear)(params.pairs.weights)
    (gradients.clear if set_to_none else gradients.zero)(params.unmastered)
    stepper.zero_grad()


def _update(params: Parameters, run: Callable[[], Any]) -> Any:
    """Run code that updates the masters, and round them into the weights."""
    pairs, hooked = params.pairs, []
    if pairs.masters:
        optimizers = (each for each in params.optimizers if isinstance(each, torch.optim.Optimizer))
        hooked = list(filter(_torch_private.has_step_hooks, optimizers))
    if not hooked:
        try:
            return run()
        finally:
            params.pairs.write_weights()

    def adopt(*_: Any) -> None:
        pairs.adopt_weight_edits()

    # A step hook may edit the weights, so they must be up to date on both sides of the update.
    with contextlib.ExitStack() as hooks:
        hooks.callback(lambda: params.pairs.show_master_edits())
        for optimizer in hooked:
            hooks.enter_context(optimizer.register_step_pre_hook(adopt))
            after = optimizer.register_step_post_hook(lambda *_: pairs.write_weights())
            _torch_private.run_first(hooks.enter_context(after))
        return run()
