"""A rule in plain torch: the fallback for any tensor, and the reference for the kernels."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ... import _torch_support
from ..._torch_private import stored_values
from ..runtime import mark_written
from .rule import Call, Column, Fold, Rule


@torch.no_grad()
def apply_definition(
    rule: Rule, columns: Sequence[Column], call: Call, rows: Iterable[int]
) -> None:
    """Apply a rule to some rows, without reading a device from the host."""
    for index in rows:
        _apply_row(rule, [None if c is None else c[index] for c in columns], call, index)


def _apply_row(rule: Rule, row: list[Any], call: Call, index: int) -> None:
    tensors: list[Any] = [t if t is None else _real_and_strided(t) for t in row]
    first = tensors[0]
    double = any(t is not None and t.dtype is torch.float64 for t in tensors)
    wide = torch.float64 if double else torch.float32
    args = _arguments(rule, call, first.device)
    args.index, args.dtypes = index, [t if t is None else t.dtype for t in tensors]
    inputs = [tensors[slot] for slot in rule.reads]
    values = [t if t is None else t.to(first.device, wide).reshape(first.shape) for t in inputs]
    results = rule.formula(args, *values)

    skip = None if call.skip is None else call.skip.reshape(()) != 0
    if call.overflow is not None and "probe" in results:
        bad = _whole(~results["probe"].isfinite().all())
        call.overflow.masked_fill_(_unless(skip, bad).to(call.overflow.device), 1)
    if call.totals is not None and first.numel():
        totals = torch.stack([_whole(_fold(term, rule.fold)) for term in results["terms"]])
        call.totals[index] = _unless(skip, totals)
    for slot in rule.writes:
        if (target := tensors[slot]) is not None:
            new = results[rule.names[slot]].to(target.device).reshape(target.shape)
            if skip is not None:
                new = torch.where(skip.to(new.device), target, new)
            if slot in rule.tracked:
                _write(row[slot], target, new)
            else:
                _write(row[slot].data, target.data, new)


def _write(tensor: torch.Tensor, view: torch.Tensor, new: torch.Tensor) -> None:
    if tensor.is_conj():
        tensor.copy_(torch.view_as_complex(new.contiguous()))
        return
    view.copy_(new)
    if tensor.layout is not torch.strided:
        mark_written([tensor])


def _arguments(rule: Rule, call: Call, device: torch.device) -> SimpleNamespace:
    args = SimpleNamespace(**call.args)
    for name, value in call.args.items():
        if isinstance(value, torch.Tensor):
            value = value.to(device)
            setattr(args, name, value.reshape(()) if name in rule.scalars else value)
    return args


def _real_and_strided(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout is not torch.strided:
        _torch_support.updates.require()
        tensor = stored_values(tensor)
    if tensor.is_conj():
        return torch.view_as_real(tensor.resolve_conj())
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _fold(terms: torch.Tensor, fold: Fold) -> torch.Tensor:
    if fold is Fold.WRAPPING_SUM:
        return terms.sum(dtype=torch.int32)
    return terms.max() if fold is Fold.MAX else terms.sum()


def _unless(skip: torch.Tensor | None, value: torch.Tensor) -> torch.Tensor:
    return value if skip is None else value.masked_fill(skip.to(value.device), 0)


def _whole(result: Any) -> torch.Tensor:
    """A reduction of a DTensor is partial until it is gathered."""
    return result.full_tensor() if hasattr(result, "full_tensor") else result
