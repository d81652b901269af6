"""Watching the ops of a scope, and running one again in fp32 when it refuses its dtypes."""

import inspect
from collections.abc import Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from apex_compat import _torch_support
from apex_compat._policy import HALF_DTYPES, NARROW_DTYPES
from apex_compat._scope import refusals, state
from apex_compat._scope.attempts import Attempt
from apex_compat._scope.nested import tensors_in
from apex_compat._scope.sites import Site
from apex_compat._scope.state import Scope
from apex_compat._scope.widening import Widened

#: These run arbitrary code, with effects that a second attempt would repeat.
_NEVER_RETRIED = frozenset({"backward", "grad", "apply_", "map_", "map2_", "__set__"})
#: These accept a half and an fp32 operand in forward, and raise in backward, too late for a repair.
_REFUSED_IN_BACKWARD = frozenset({"huber_loss", "mse_loss", "smooth_l1_loss"})
#: torch's own Python functions that may draw random numbers before they refuse.
_DRAW_FIRST = frozenset(
    "gumbel_softmax lobpcg multi_head_attention_forward pca_lowrank svd_lowrank".split()
)


class _Watcher(TorchFunctionMode):
    """The torch function mode that repairs. It retries only the failed op, not the user's code."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)  # your op: apex_compat only passes it on
        name, thread = getattr(func, "__name__", "an op"), state.local.state
        attempt = Attempt((*args, *kwargs.values())) if _is_composite(func, name) else None
        try:
            if name in _REFUSED_IN_BACKWARD and not thread.region.in_amp:
                _check_operands(args)
            # Call the op in half even if it is known to fail. The failed call may save tensors, and
            # a checkpoint needs its recomputation to save the same ones as its forward pass.
            result = func(*args, **kwargs)  # your op: apex_compat only passes it on
        except refusals.ERRORS as error:
            if thread.site is None or not _can_retry(name, args, kwargs, error, attempt):
                raise
            result = _retry(thread.site, func, name, args, kwargs, error)
            if result is error:
                del result
                raise
        if thread.attempt is not None:
            thread.attempt.note_op(name, args, kwargs, result)
        return result


WATCHER = _Watcher()


def _is_composite(func: Any, name: str) -> bool:
    """Whether the op may have effects before it refuses. A built-in op checks its dtypes first."""
    if inspect.isfunction(func):
        return name in _DRAW_FIRST or not str(func.__module__).startswith("torch")
    return type(func).__module__ == "torch._ops" and not str(func).startswith("aten.")


def _check_operands(args: tuple[Any, ...]) -> None:
    """Raise now what backward would raise later, so that the op is repaired while it can be."""
    operands = tensors_in(args[:2])
    dtypes = {tensor.dtype for tensor in operands}
    mixed = torch.float32 in dtypes and not dtypes.isdisjoint(HALF_DTYPES)
    half_learns = any(t.requires_grad and t.dtype in HALF_DTYPES for t in operands)
    if mixed and half_learns and not torch.is_autocast_enabled(operands[0].device.type):
        raise RuntimeError("its backward would refuse a Half operand beside a Float one")


def _can_retry(name: str, args: Any, kwargs: Any, error: Exception, tried: Attempt | None) -> bool:
    writes_in_turn = name.startswith("_foreach") and name.endswith("_")
    if name in _NEVER_RETRIED or writes_in_turn or not refusals.is_refusal(error):
        return False
    dtypes = [tensor.dtype for tensor in tensors_in((args, kwargs))] + [kwargs.get("dtype")]
    under_autocast = state.Autocast.current(state.local.state.region.device_type).enabled
    if not under_autocast and not any(dtype in NARROW_DTYPES for dtype in dtypes):
        refusals.rule_out(error)
        return False
    return tried is None or tried.undo(error)


def _retry(site: Site, func: Any, name: str, args: Any, kwargs: Any, error: Exception) -> Any:
    """The op's result in fp32, or ``error`` if that fails too."""
    widened = Widened()
    if kwargs.get("dtype") in HALF_DTYPES:
        kwargs = {**kwargs, "dtype": torch.float32}
    wide_args, wide_kwargs = widened((args, kwargs))
    try:
        result = state.here().without_autocast().run(func, *wide_args, **wide_kwargs)
    except torch.cuda.OutOfMemoryError:
        raise
    except refusals.ERRORS:
        refusals.rule_out(error)
        return error
    result = widened.write_back(result, saturate="without overflow" in str(error))
    note_op_repair(site, name, error)
    return result


def note_op_repair(site: Site, name: str, error: Exception) -> None:
    state.local.state.repairs += 1
    site.watch_from_now_on()
    refusals.note_repair(site, name, error, refusals.op_fix(name, error))


def watched(scope: Scope) -> Scope:
    """The scope with its ops repaired, at a few microseconds for each op that it runs."""
    off = refusals.repair_mode() == "off" or torch.jit.is_tracing() or scope.region.compiled
    if off or not _torch_support.watching.available():
        return scope
    return scope.but(watcher=WATCHER)


def settle(site: Site, call_key: Hashable) -> None:
    """Call after a watched call. Unless the site needed a repair, stop watching such calls."""
    if not (site.needs_watch or torch.jit.is_tracing() or refusals.repair_mode() == "always"):
        site.settled.add(call_key)


def unwatched_attention(training: bool, forward: Any, module: Any, args: Any, kwargs: Any) -> Any:
    """Run an attention module unwatched in eval mode, where watching turns off its fast path."""
    if torch.compiler.is_compiling() or training:
        return forward(module, *args, **kwargs)
    thread = state.local.state
    site, effects = thread.site, thread.effects
    if thread.region.watcher is None or site is None:
        return forward(module, *args, **kwargs)
    try:
        return state.here().but(watcher=None).run(forward, module, *args, **kwargs)
    except refusals.ERRORS as error:
        if thread.effects != effects or not refusals.is_refusal(error):
            raise
        result = forward(module, *args, **kwargs)
        note_op_repair(site, "the fast path", error)
        return result
