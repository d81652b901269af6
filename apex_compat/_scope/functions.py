"""Running a custom autograd Function again in fp32 when it refuses its dtypes.

A call is *tried* if its side effects are recorded, so that it can be undone and retried. That is
done when its scope is watched, when its arguments have new types, dtypes or flags, and once the
Function has needed a repair. Other calls run directly.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from apex_compat._scope import refusals, repair, state
from apex_compat._scope.attempts import TENSOR_HOLDERS, Attempt
from apex_compat._scope.widening import Widened, may_be_state
from apex_compat._torch_private import DIRTY, TO_SAVE

_CALL_KEY, _ATTEMPT, _SAVED = "_amp_call_key", "_amp_attempt", "_amp_saved"
_FORWARD_WAS_FP32 = "_amp_forward_was_fp32"
_MAX_CALL_KEYS = 256
_FIX = (
    "Decorate its forward with torch.amp.custom_fwd(cast_inputs=torch.float32) and its backward "
    "with torch.amp.custom_bwd, or call amp.keep_fp32() on the module."
)


@dataclass(eq=False)
class FunctionHistory:
    """What has been seen of one Function class.

    Attributes:
        settled: each ("forward" or "backward", `_key_of` the arguments) that has been tried.
        repaired: whether any call has needed a repair. If so, ``settled`` is ignored.
        ran_in_half: whether autocast has run an op of its ``forward`` in half.
        recomputes: whether replay has turned the user's autocast on in its ``backward``. None until
            ``backward`` has run.
    """

    settled: set[Hashable] = field(default_factory=set)
    repaired: bool = False
    ran_in_half: bool = False
    recomputes: bool | None = None

    def needs_no_scope(self) -> bool:
        """Whether it has needed neither a repair nor, in ``backward``, the user's autocast."""
        seen = self.recomputes is False if torch.is_grad_enabled() else bool(self.settled)
        return seen and not self.repaired


def saved_tensors(unpack: Callable[[Any], tuple[Any, ...]]) -> property:
    """``ctx.saved_tensors``, cached for a retry, since a checkpoint allows only one unpacking."""
    return property(lambda ctx: _kept(ctx, unpack) if _ATTEMPT in vars(ctx) else unpack(ctx))


def _kept(ctx: Any, unpack: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
    attributes = vars(ctx)
    if _SAVED not in attributes:
        thread = state.local.state
        # Unpacking may recompute a checkpoint. A retry uses the cached result, so the side effects
        # of that recomputation must not count against the attempt.
        effects, attempt, thread.attempt = thread.effects, thread.attempt, None
        try:
            attributes[_SAVED] = unpack(ctx)
        finally:
            thread.effects, thread.attempt = effects, attempt
        attributes[_ATTEMPT].was_given(attributes[_SAVED])
    return attributes[_SAVED]  # type: ignore[no-any-return]


def forward(
    function: type,
    history: FunctionHistory,
    ctx: Any,
    run: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> Any:
    """Call ``run``, the Function's ``forward``, and if need be again with fp32 inputs."""
    attributes = vars(ctx)
    call_key = attributes[_CALL_KEY] = tuple(map(_key_of, (*args, *kwargs.values())))
    if _is_settled(history, ("forward", call_key)):
        return _directly(history, run, args, kwargs)
    before = dict(attributes)

    def clear_context() -> None:
        attributes.clear()
        attributes.update(before)
        for name in (TO_SAVE, DIRTY):
            setattr(ctx, name, ())

    def in_fp32() -> Any:
        widened = Widened(may_be_state)
        wide_args, wide_kwargs = widened((args, kwargs))
        result = state.here().without_autocast().run(run, *wide_args, **wide_kwargs)
        result = widened.write_back(result, getattr(ctx, DIRTY) or ())
        # Save the half inputs in place of their fp32 copies. They take half the memory, and double
        # backward needs their link to the graph.
        for name in (TO_SAVE, DIRTY):
            if tensors := getattr(ctx, name):
                setattr(ctx, name, tuple(map(widened.original, tensors)))
        attributes[_FORWARD_WAS_FP32] = True
        return result

    trial = _Trial(function, history, "forward", call_key, Attempt((*args, *kwargs.values())))
    return trial.run(lambda: run(*args, **kwargs), in_fp32, clear_context)


def backward(
    function: type, history: FunctionHistory, ctx: Any, run: Callable[..., Any], grads: Any
) -> Any:
    """Call ``run``, the Function's ``backward``, and if need be again with fp32 tensors."""
    attributes = vars(ctx)
    call_key = attributes.get(_CALL_KEY)
    if _FORWARD_WAS_FP32 not in attributes and _is_settled(history, ("backward", call_key)):
        return _directly(history, run, (ctx, *grads), {})
    kept = {
        name: value
        for name, value in attributes.items()
        if isinstance(value, TENSOR_HOLDERS) and not name.startswith("_amp_")
    }

    def in_fp32() -> Any:
        widened = Widened(may_be_state)
        attributes[_SAVED] = widened(ctx.saved_tensors)
        attributes.update(widened(kept))
        try:
            result = state.here().without_autocast().run(run, ctx, *Widened()(grads))
            widened.write_back(None)
            return result
        finally:
            attributes.update(kept)

    attempt = attributes[_ATTEMPT] = Attempt((*grads, *kept.values()))
    try:
        if _FORWARD_WAS_FP32 in attributes:
            return in_fp32()
        trial = _Trial(function, history, "backward", call_key, attempt)
        return trial.run(lambda: run(ctx, *grads), in_fp32, lambda: None)
    finally:
        attributes.pop(_ATTEMPT, None)
        attributes.pop(_SAVED, None)


def _key_of(arg: Any) -> Hashable:
    if isinstance(arg, torch.Tensor):
        return arg.dtype, arg.is_cpu
    return arg if isinstance(arg, (bool, str)) else type(arg).__name__


def _is_settled(history: FunctionHistory, call: Hashable) -> bool:
    known = call in history.settled or len(history.settled) >= _MAX_CALL_KEYS
    return known and not history.repaired and state.local.state.region.watcher is None


def _directly(history: FunctionHistory, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return run(*args, **kwargs)
    except refusals.ERRORS as error:
        history.repaired |= refusals.is_refusal(error)  # so that the next call is tried
        raise


@dataclass
class _Trial:
    function: type
    history: FunctionHistory
    phase: str
    call_key: Hashable
    attempt: Attempt

    def run(
        self, as_given: Callable[[], Any], in_fp32: Callable[[], Any], clear: Callable[[], None]
    ) -> Any:
        site, history = state.local.state.site, self.history
        if site is None or refusals.repair_mode() == "off":
            history.ran_in_half = True
            history.settled.add((self.phase, self.call_key))
            return as_given()
        if (self.function, self.phase) in site.fp32_functions:
            return in_fp32()
        operation = f"{self.function.__name__}.{self.phase}"
        try:
            return self._watched(as_given)
        except refusals.ERRORS as error:
            if not (refusals.is_refusal(error) and self.attempt.saw_half()):
                raise
            clear()
            if not self.attempt.undo(error):
                reason = (
                    f"{operation} was not run again in fp32, because it had already edited a "
                    "tensor in place or called a module."
                )
                refusals.explain(error, site, reason)
                raise
            try:
                result = in_fp32()
            except refusals.ERRORS as second_error:
                if not refusals.is_refusal(second_error):
                    raise
                refusals.rule_out(error)
                raise error from None
            history.repaired = True
            site.fp32_functions.add((self.function, self.phase))
            refusals.note_repair(site, operation, error, _FIX)
            return result

    def _watched(self, as_given: Callable[[], Any]) -> Any:
        thread, history = state.local.state, self.history
        outer, repairs = thread.attempt, thread.repairs

        def attempted() -> Any:
            thread.attempt = self.attempt  # leaving the scope puts the outer one back
            return as_given()

        try:
            result = repair.watched(state.here()).run(attempted)
        finally:
            if outer is not None:
                outer.include(self.attempt)
        history.ran_in_half |= self.attempt.ran_in_half and self.phase == "forward"
        history.repaired |= thread.repairs != repairs
        history.settled.add((self.phase, self.call_key))
        return result
