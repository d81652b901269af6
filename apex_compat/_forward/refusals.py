"""Telling an error about dtypes from any other, and what we say about it."""

import os
import re
import traceback
import warnings

import torch

from apex_compat._forward.records import MAX_REPAIRS, Record, Repair, process

#: What ops and extensions raise about dtypes.
ERRORS = (RuntimeError, TypeError, ValueError, AssertionError)

_ABOUT_DTYPES = re.compile(
    r"Half(Tensor|Type)?\b|Float(Tensor|Type)?\b|BFloat16|(?i:\bb?(float|fp)(16|32)\b|dtype"
    r"|scalar.?type|half.precision|(float|half) tensor|(be|expected) (a )?float\b"
    r"|same type|types other than float|unsafe to autocast)"
)
_MARK = "\n\napex_compat: "
_MODES = {"0": "off", "1": "first", "always": "always"}


def repair_mode() -> str:
    """From the environment: "off", "first" (watch a module's first calls) or "always"."""
    value = os.environ.get("APEX_COMPAT_REPAIR") or "1"
    if value not in _MODES:
        raise ValueError(f"APEX_COMPAT_REPAIR is {value!r}. Set it to 0, 1 or always.")
    return _MODES[value]


def is_refusal(error: BaseException) -> bool:
    """Whether this error is about dtypes, and no inner call has given up on it already."""
    text = str(error)
    if isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in text or _MARK in text:
        return False
    if not text and isinstance(error, AssertionError):  # a bare `assert x.dtype == ...`
        text = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return bool(_ABOUT_DTYPES.search(text))


def explain(error: BaseException, record: Record, reason: str) -> None:
    """Add the module, the cause and the fix to an error that will be raised again."""
    error.args = (
        f"{error}{_MARK}an op in {record} refused its dtypes. {reason} Cast its operands with "
        f".float(), or call amp.keep_fp32() on this {record.kind}. For a function of an extension, "
        "call amp.register_float_function(module, name).",
    )


def op_fix(operation: str, error: BaseException) -> str:
    if "without overflow" in str(error):
        return "Use torch.finfo(x.dtype).min or .max in place of the constant."
    if operation == "binary_cross_entropy":
        return "Drop the sigmoid and use BCEWithLogitsLoss."
    return "Give it operands of one dtype that it supports, with .float() or .to(other.dtype)."


def note_repair(record: Record, operation: str, error: BaseException, fix: str) -> None:
    """List a repair for the report, and warn once for each class of module."""
    key = (record.name, operation)
    if key in process.repairs:
        return
    cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    if len(process.repairs) < MAX_REPAIRS:
        process.repairs[key] = Repair(str(record), operation, cause, fix)
    if (record.kind, operation) not in process.warned:
        process.warned.add((record.kind, operation))
        warnings.warn(
            f"apex_compat: {operation} in {record} refused its dtypes ({cause}) and now runs in "
            f"fp32. To fix it for good: {fix}",
            stacklevel=2,
        )
