"""Putting an optimizer under amp. It keeps its class and identity; methods go on the instance."""

import functools
from typing import Any

import torch
import wrapt

from apex_compat import _torch_private, _torch_support
from apex_compat._patches import MODELS
from apex_compat._policy import Policy
from apex_compat._update import checkpoint, masters, replicas
from apex_compat._update.guard import GuardedOptimizer
from apex_compat._update.parameters import cast_state, flat_params
from apex_compat._update.stepper import Stepper
from apex_compat.amp import _models
from apex_compat.amp._amp_state import _amp_state
from apex_compat.amp._methods import Methods
from apex_compat.amp._stash import Stash

#: A key in an optimizer's __dict__. It maps each attribute that we set to its old value, or None.
_REPLACED = "_amp_replaced"
_MAX_WRAPPERS = 8


def chain_of(optimizer: Any) -> list[Any]:
    """The optimizers that this one wraps, innermost first, then itself. Empty for other objects."""
    chain: list[Any] = []
    for _ in range(_MAX_WRAPPERS):
        if _is_optimizer(optimizer):
            chain.insert(0, optimizer)
        inner = [
            value
            for value in getattr(optimizer, "__dict__", {}).values()
            if _is_optimizer(value) and (not chain or _same_params(value, chain[0]))
        ]
        if not inner or any(inner[0] is each for each in chain):
            break
        optimizer = inner[0]
    return chain


def is_managed(optimizer: Any) -> bool:
    return any(_REPLACED in vars(each) for each in chain_of(optimizer))


def check(optimizer: Any, use_masters: bool = False) -> None:
    if hasattr(type(optimizer), "backward") and "FP16_Optimizer" in type(optimizer).__name__:
        raise RuntimeError(
            "An FP16_Optimizer keeps master weights and a loss scale of its own, so it cannot be "
            "used with amp. Pass the optimizer that it wraps, and drop the FP16_Optimizer."
        )
    if not (chain := chain_of(optimizer)):
        raise TypeError(
            "optimizers must be an optimizer or a list of them, but got "
            f"{type(optimizer).__name__}. An optimizer has `param_groups` and `step`."
        )
    if use_masters and any(replicas.is_named(each, "ZeroRedundancyOptimizer") for each in chain):
        raise RuntimeError(replicas.no_masters_for("ZeroRedundancyOptimizer"))
    if use_masters:
        replicas.refuse_sharding(flat_params(chain[0]))
    _torch_support.optimizers.require()
    _torch_support.scheduler_marks.available()


def stepper_of(optimizer: Any) -> Stepper:
    """The optimizer's `Stepper`. An optimizer that ``initialize`` was not given is set up now."""
    attributes = getattr(optimizer, "__dict__", {})
    if _REPLACED in attributes:
        return attributes["_amp_stash"].stepper  # type: ignore[no-any-return]
    check(optimizer)
    chain = chain_of(optimizer)
    if hasattr(optimizer, "_amp_stash") and is_managed(optimizer):
        # A wrapper that forwards attributes to an initialized optimizer. apex accepted one without
        # patching its methods, so we do too.
        params = optimizer._amp_stash.stepper.params
        params.add_optimizers(chain)
        params.wrapped = True
        return optimizer._amp_stash.stepper  # type: ignore[no-any-return]
    if is_managed(optimizer):
        return _adopt(chain)
    held = flat_params(chain[0])
    use_masters = _needs_masters(held)
    check(optimizer, use_masters)
    _amp_state.start_waiting_scalers(held)
    stepper = _adopt(chain)
    stepper.params.set_up(use_masters)
    return stepper


def prepare(optimizer: Any, policy: Policy) -> None:
    """Put an optimizer under amp. ``initialize`` calls this after it has cast the models."""
    chain = chain_of(optimizer)
    stepper = _adopt(chain)
    stepper.loss_scale = policy.loss_scale
    stepper.params.set_up(policy.master_weights)
    if not policy.master_weights and not isinstance(chain[0], GuardedOptimizer):
        _amp_state.advice.check_eps(chain[0])
        if policy.model_dtype is not None:
            for param, entry in getattr(chain[0], "state", {}).items():
                if isinstance(param, torch.Tensor):
                    cast_state(entry, param.dtype)


def release(optimizer: Any) -> None:
    """Restore the optimizer's original methods, and put the weights back in place of masters."""
    if not is_managed(optimizer):
        return
    stepper = stepper_of(optimizer)
    params = stepper.params
    params.use_masters = False
    params.rebuild()
    params.plain.stop()
    for param in params.unmastered:
        cast_state(getattr(params.optimizers[0], "state", {}).get(param), param.dtype)
    del _amp_state.steppers[stepper]
    for each in (each for each in params.optimizers if _REPLACED in vars(each)):
        scheduled = hasattr(each.step, _torch_private.STEP_IS_TRACKED)
        for name, earlier in vars(each).pop(_REPLACED).items():
            del vars(each)[name]
            if earlier is not None:
                vars(each)[name] = earlier
        if scheduled and not hasattr(each.step, _torch_private.STEP_IS_TRACKED):
            # A scheduler that was built under amp warns unless it finds its mark on `step`.
            each.step = functools.partial(each.step)
            setattr(each.step, _torch_private.STEP_IS_TRACKED, True)
            setattr(each, _torch_private.STEP_WAS_CALLED, True)


def guard_masters() -> None:
    """Patch the two places where torch would mishandle an optimizer that has or needs masters."""
    MODELS.wrap(torch.optim.Optimizer, "load_state_dict", _adopt_on_loading)
    wrapt.register_post_import_hook(_guard_checkpoints, _torch_private.CHECKPOINT_HELPERS)


def _adopt_on_loading(run: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
    """Set up an optimizer that was built after ``initialize`` before its state is loaded.

    It still holds the half weights, and torch would round the loaded state to their dtype.
    """
    if _REPLACED in vars(optimizer) or not _needs_masters(flat_params(optimizer)):
        return run(*args, **kwargs)
    saved = args[0] if args else kwargs["state_dict"]
    return checkpoint.load_state_dict(stepper_of(optimizer).params, saved, run)


def _guard_checkpoints(helpers: Any) -> None:
    def refuse_masters(run: Any, _: Any, args: Any, kwargs: Any) -> Any:
        for optimizer in args[1] if len(args) > 1 else ():
            if is_managed(optimizer) and stepper_of(optimizer).params.use_masters:
                raise RuntimeError(
                    replicas.no_masters_for(f"{helpers.__name__}'s optimizer state")
                    + " Or give torch.distributed.checkpoint optimizer.state_dict() itself."
                )
        return run(*args, **kwargs)

    if MODELS and _torch_support.checkpoint_helpers.available():
        MODELS.wrap(helpers, _torch_private.CHECKPOINT_ENTRY, refuse_masters)


def _needs_masters(params: list[torch.Tensor]) -> bool:
    if any(masters.weight_behind(param) is not param for param in params):
        return True
    return _models.any_wants_a_master(params)


def _is_optimizer(value: Any) -> bool:
    if isinstance(value, (torch.nn.Module, type)):
        return False
    return hasattr(type(value), "step") and hasattr(value, "param_groups")


def _same_params(one: Any, other: Any) -> bool:
    return list(map(id, flat_params(one))) == list(map(id, flat_params(other)))


def _adopt(chain: list[Any]) -> Stepper:
    stash = next((vars(each)["_amp_stash"] for each in chain if _REPLACED in vars(each)), None)
    if stash is None:
        stepper = Stepper(_amp_state.loss_scale, _amp_state.journal, _amp_state.steppers)
        _amp_state.steppers[stepper] = None
        stash = Stash(stepper, Methods(stepper))
    for each in chain:
        if _REPLACED not in vars(each):
            stash.stepper.params.add_optimizers([each])
            new = {"_amp_stash": stash, **stash.methods.for_optimizer(each)}
            vars(each).update(new, **{_REPLACED: {name: vars(each).get(name) for name in new}})
    return stash.stepper  # type: ignore[no-any-return]
