"""Recognising errors about dtypes, and the warnings and advice that we give for them."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch

from apex_compat._scope import state
from apex_compat._scope.sites import MAX_REPAIRS, Repair, Site, log

#: What ops and extensions raise about dtypes.
ERRORS = (RuntimeError, TypeError, ValueError, AssertionError)
#: Begins our advice in an error's text.
MARK = "\n\napex_compat: "

_HALF = r"Half(Tensor|Type)?\b|BFloat16|(?i:\bb?(float|fp)16\b|half.precision|half tensor)"
_WANTS_FLOAT = (
    r"(?i:\b(float|fp)32\b|float tensor|(be|expected) (a )?float\b|types other than float"
    r"|unsafe to autocast)"
)
#: A loose match is enough to retry an op: if fp32 does not help, the first error is raised.
_ABOUT_DTYPES = re.compile(
    rf"{_HALF}|{_WANTS_FLOAT}|Float(Tensor|Type)?\b|(?i:dtype|scalar.?type|same type)"
)
_OTHER_DTYPE = re.compile(r"(?i)\b(long|double|u?int\d*|bool|byte|float64)(tensor)?\b")
#: These errors mention a dtype, but are about arguments, shapes, devices, in-place edits or values.
_ONLY_MENTIONS = re.compile(
    r"combination of arguments|Tensor\{|(?=.*\.cuda\.Half)(?=.*torch\.Half)"
    r"|modified by an inplace operation|\btensor\("
)
_RULED_OUT = "_amp_ruled_out"
_MODES = {"0": "off", "1": "first", "always": "always"}


def repair_mode() -> str:
    """From the environment: "off", "first" (watch a site's first calls) or "always"."""
    value = os.environ.get("APEX_COMPAT_REPAIR") or "1"
    if value not in _MODES:
        raise ValueError(f"APEX_COMPAT_REPAIR is {value!r}. Set it to 0, 1 or always.")
    return _MODES[value]


def is_refusal(error: BaseException) -> bool:
    """Whether this error may be about dtypes, and `explain` has not already added advice to it."""
    text = _text(error)
    if isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in text or MARK in text:
        return False
    return isinstance(error, ERRORS) and bool(_ABOUT_DTYPES.search(text))


def rule_out(error: BaseException) -> None:
    """Mark an error that fp32 does not fix, so that no advice about dtypes is added to it."""
    vars(error)[_RULED_OUT] = True


def explained(site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, and `explain` the error that it may raise."""
    try:
        return function(*args, **kwargs)
    except ERRORS as error:
        explain(error, site)
        raise


def explain(error: BaseException, site: Site, reason: str = "") -> None:
    """Add the cause and the fix to an error raised in a site, if half precision caused it."""
    if not _is_about_half(error):
        return
    region = state.local.state.region
    if repair_mode() == "off":
        reason = "APEX_COMPAT_REPAIR=0 has turned repair off."
    elif not reason and (region.watcher is not None or not site.settled):
        reason = "It could not be run again in fp32."
    elif not reason:
        reason = (
            "Only first calls are watched for that, and they did not reach this op. "
            "APEX_COMPAT_REPAIR=always watches them all."
        )
        site.watch_from_now_on()
    fix = "Cast its operands with .float(), under torch.autocast(device, enabled=False)."
    if not region.in_user_autocast:
        fix = (
            "Cast its operands with .float(), or call amp.keep_fp32() on its module. For a "
            "function of an extension, call amp.register_float_function(module, name)."
        )
    error.args = (f"{error}{MARK}an op in {site} refused its dtypes. {reason} {fix}",)


def advising(excepthook: Callable[..., Any]) -> Callable[..., None]:
    """An excepthook that adds advice to an error from outside all scopes."""

    def hook(kind: Any, error: BaseException, trace: Any) -> None:
        excepthook(kind, error, trace)
        if _is_about_half(error):
            print(
                f"{MARK[1:]}an op outside the model refused its dtypes. A half tensor may have "
                "come from a hook, an attribute or a submodule. Cast it with .float(), or run that "
                "code under amp.autocast().",
                file=sys.stderr,
            )

    return hook


def op_fix(operation: str, error: BaseException) -> str:
    if "without overflow" in str(error):
        return "Use torch.finfo(x.dtype).min or .max in place of the constant."
    if operation == "binary_cross_entropy":
        return "Drop the sigmoid and use BCEWithLogitsLoss."
    return "Give it operands of one dtype that it supports, with .float() or .to(other.dtype)."


def note_repair(site: Site, operation: str, error: BaseException, fix: str) -> None:
    """List a repair for the report, and warn once for each class of module."""
    key = (site.name, operation)
    if key in log.repairs:
        return
    cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    if len(log.repairs) < MAX_REPAIRS:
        log.repairs[key] = Repair(str(site), operation, cause, fix)
    if (site.label, operation) not in log.warned:
        log.warned.add((site.label, operation))
        warnings.warn(
            f"apex_compat: {operation} in {site} refused its dtypes ({cause}) and now runs in "
            f"fp32. To fix it for good: {fix}",
            stacklevel=2,
        )


def _text(error: BaseException) -> str:
    if isinstance(error, AssertionError) and not error.args and error.__traceback__:
        return traceback.extract_tb(error.__traceback__)[-1].line or ""  # `assert x.dtype == ...`
    return str(error)


def _is_about_half(error: BaseException) -> bool:
    """Whether to add advice. Stricter than `is_refusal`, since no retry confirms the match."""
    text = _text(error)
    if _RULED_OUT in vars(error) or not is_refusal(error) or _ONLY_MENTIONS.search(text):
        return False
    if re.search(_HALF, text):
        return True
    asserted = isinstance(error, AssertionError) and "dtype" in text
    return (asserted or bool(re.search(_WANTS_FLOAT, text))) and not _OTHER_DTYPE.search(text)
