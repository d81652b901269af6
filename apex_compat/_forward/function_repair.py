"""Running a custom autograd Function again in fp32 when it refuses its dtypes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from apex_compat._forward import refusals, state
from apex_compat._forward.nested import tensors_in
from apex_compat._forward.repair import Widened, may_be_statistics, version
from apex_compat._policy import NARROW_DTYPES
from apex_compat._torch_private import DIRTY, TO_SAVE

_ATTEMPT = "_amp_attempt"
_FORWARD_WAS_FP32 = "_amp_forward_was_fp32"
_TENSOR_HOLDERS = (torch.Tensor, list, tuple)
_FIX = (
    "Decorate its forward with torch.amp.custom_fwd(cast_inputs=torch.float32) and its backward "
    "with torch.amp.custom_bwd, or call amp.keep_fp32() on the module."
)


class _Attempt:
    """What a call was given, and whether it has left any trace yet."""

    __slots__ = ("_effects", "_given", "_statistics", "_versions", "saved")

    def __init__(self, args: Iterable[Any]) -> None:
        self.saved: tuple[Any, ...] | None = None
        self._effects = state.local.state.effects
        self._given: list[torch.Tensor] = []
        self._versions: list[int | None] = []
        self.was_given(args)
        first_call = state.local.state.region.watched
        self._statistics = [
            (t, t.clone()) for t in self._given if first_call and may_be_statistics(t)
        ]

    def was_given(self, values: Iterable[Any]) -> None:
        tensors = tensors_in([value for value in values if isinstance(value, _TENSOR_HOLDERS)])
        self._given += tensors
        self._versions += map(version, tensors)

    def restore_statistics(self) -> None:
        for tensor, values in self._statistics:
            tensor.data.copy_(values)

    def saw_half(self) -> bool:
        return any(tensor.dtype in NARROW_DTYPES for tensor in self._given)

    def left_no_trace(self) -> bool:
        untouched = list(map(version, self._given)) == self._versions
        return untouched and state.local.state.effects == self._effects


def saved_tensors(ctx: Any, unpack: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
    """``ctx.saved_tensors``, kept for a retry: a checkpoint lets them be unpacked only once."""
    attempt = vars(ctx).get(_ATTEMPT)
    if attempt is None:
        return unpack(ctx)
    if attempt.saved is None:
        thread = state.local.state
        effects = thread.effects
        attempt.saved = unpack(ctx)
        thread.effects = effects  # whatever unpacking recomputed will not run again
        attempt.was_given(attempt.saved)
    return attempt.saved


def forward(
    function: type, ctx: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Call ``run``, the Function's ``forward``, and if need be again with fp32 inputs."""

    def in_fp32() -> Any:
        widened = Widened()
        wide_args, wide_kwargs = widened((args, kwargs))
        with state.without_autocast():
            result = run(*wide_args, **wide_kwargs)
        result = widened.write_back(result, getattr(ctx, DIRTY) or ())
        # Save the inputs themselves: they take half the memory, and keep double backward whole.
        for name in (TO_SAVE, DIRTY):
            if tensors := getattr(ctx, name):
                setattr(ctx, name, tuple(map(widened.original, tensors)))
        vars(ctx)[_FORWARD_WAS_FP32] = True
        return result

    attempt = _Attempt((*args, *kwargs.values()))
    return _run(function, "forward", attempt, lambda: run(*args, **kwargs), in_fp32)


def backward(function: type, ctx: Any, run: Callable[..., Any], grads: tuple[Any, ...]) -> Any:
    """Call ``run``, its ``backward``, and if need be again with all its tensors in fp32."""
    attributes = vars(ctx)
    kept = {key: value for key, value in attributes.items() if _holds_tensors(key, value)}
    attempt = _Attempt((*grads, *kept.values()))

    def in_fp32() -> Any:
        widened = Widened()
        attempt.saved = widened(ctx.saved_tensors)
        attributes.update(widened(kept))
        try:
            with state.without_autocast():
                return run(*widened(grads))
        finally:
            attributes.update(kept)

    attributes[_ATTEMPT] = attempt
    try:
        if _FORWARD_WAS_FP32 in attributes:
            return in_fp32()
        return _run(function, "backward", attempt, lambda: run(*grads), in_fp32)
    finally:
        attributes.pop(_ATTEMPT, None)


def _holds_tensors(name: str, value: Any) -> bool:
    return isinstance(value, _TENSOR_HOLDERS) and not name.startswith("_amp_")


def _run(
    function: type,
    phase: str,
    attempt: _Attempt,
    as_given: Callable[[], Any],
    in_fp32: Callable[[], Any],
) -> Any:
    record = state.local.state.record
    if record is None:
        return as_given()
    if (function, phase) in record.fp32_functions:
        return in_fp32()
    operation = f"{function.__name__}.{phase}"
    try:
        return as_given()
    except refusals.ERRORS as error:
        if not (refusals.is_refusal(error) and attempt.saw_half()):
            raise
        if refusals.repair_mode() == "off":
            raise
        if not attempt.left_no_trace():
            reason = (
                f"{operation} was not run again in fp32, because it had already edited a tensor "
                "in place or called a module."
            )
            refusals.explain(error, record, reason)
            raise
        attempt.restore_statistics()
        try:
            result = in_fp32()
        except refusals.ERRORS as second_error:
            if refusals.is_refusal(second_error):
                raise error from None
            raise
        record.fp32_functions.add((function, phase))
        refusals.note_repair(record, operation, error, _FIX)
        return result
