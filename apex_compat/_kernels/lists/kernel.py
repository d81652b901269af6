"""A rule as a function of lists: each row goes to a kernel if one covers it, or else to torch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import Backend, Family, Kernel, mark_written
from .definition import apply_definition
from .launch import Launcher
from .layouts import PLAIN
from .rule import Call, Column, Rule
from .samples import sample
from .table import Table, sort_rows, tabulate

_CPU = torch.device("cpu")
_NUMBERS = frozenset({float, int, bool, type(None)})


def check_flag(name: str, flag: Tensor) -> None:
    """Raise unless a kernel can use this tensor as a flag."""
    if flag.dtype is not torch.int32 or flag.numel() != 1:
        raise ValueError(
            f"{name} must be an int32 tensor of one element, not {flag.dtype} {list(flag.shape)}."
        )


class ListKernel(Kernel):
    """An elementwise `Rule` over lists of fp16, bf16 and fp32 tensors, in any mix."""

    def __init__(self, family: Family, name: str, rule: Rule) -> None:
        self.rule = rule
        self._launcher = Launcher(rule)
        super().__init__(
            family,
            name,
            entries=self._launcher.entries,
            native=self._native,
            definition=self._definition,
            samples=self._samples,
            workload=lambda device: sample(rule, device, [65536] * 64, [torch.float32]),
        )

    def apply(
        self,
        *columns: Column,
        skip: Tensor | None = None,
        overflow: Tensor | None = None,
        **args: Any,
    ) -> Any:
        """Run the rule on one list per slot, and return its totals, of shape [rows, totals].

        Nothing is written if the flag ``skip`` is set. ``args`` are the rule's own arguments.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._apply)(columns, skip, overflow, args)
        return self._apply(columns, skip, overflow, args)

    def _apply(self, columns: Any, skip: Any, overflow: Any, args: dict[str, Any]) -> Any:
        rows = self._count_rows(columns)
        totals = self.rule.new_totals(rows, columns[0][0].device if rows else _CPU)
        if not rows:
            return totals
        call = Call(args, skip, overflow, totals)
        whole = tabulate(columns, range(rows))
        if whole and self._is_local(call, whole.device):  # nearly always
            if (backend := self.select(whole.device)) is None:
                self._definition(columns, call)
            else:
                self._launcher.launch(backend, whole, call)
                self._mark_written(columns, overflow)
            return totals
        if not _is_plain(call):
            self.count_fallback("tensor subclass")
            self._definition(columns, call)
            return totals
        tables, others = ([whole], {}) if whole else sort_rows(columns)
        # Every backend is chosen first, so that an error leaves all tensors as they were.
        for table, backend in [(table, self.select(table.device)) for table in tables]:
            if backend is None:
                apply_definition(self.rule, columns, call, table.indices)
            else:
                self._launch(backend, table, columns, call)
        for reason, indices in others.items():
            self.count_fallback(reason)
            apply_definition(self.rule, columns, call, indices)
        return totals

    def _count_rows(self, columns: Sequence[Column]) -> int:
        lengths = [len(column) for column in columns if column is not None]
        if len(columns) != len(self.rule.names) or len(set(lengths)) != 1:
            raise ValueError(
                f"{self.name} takes lists of one length for {', '.join(self.rule.names)}, "
                f"but got lengths {lengths}."
            )
        return lengths[0]

    def _launch(self, backend: Backend, table: Table, columns: Any, call: Call) -> None:
        local = self._on_device(call, table.device)
        self._launcher.launch(backend, table, local)
        if local.overflow is not call.overflow:
            assert call.overflow is not None and local.overflow is not None
            call.overflow.masked_fill_(local.overflow.to(call.overflow.device) != 0, 1)
        if local.totals is not call.totals:
            assert call.totals is not None and local.totals is not None
            call.totals.add_(local.totals.to(call.totals.device))
        self._mark_written(columns, call.overflow)

    def _mark_written(self, columns: Any, overflow: Tensor | None) -> None:
        written = [] if overflow is None else [overflow]
        for slot in self.rule.tracked:
            if columns[slot] is not None:
                written += [tensor for tensor in columns[slot] if tensor is not None]
        if written:
            mark_written(written)

    def _is_local(self, call: Call, device: torch.device) -> bool:
        """Whether a kernel on this device can take the call's own tensors as they are."""
        for flag in (call.skip, call.overflow):
            if flag is not None and not _is_one(flag, torch.int32, device):
                return False
        for name, value in call.args.items():
            if type(value) in _NUMBERS:
                continue
            if name in self.rule.scalars:
                fits = _is_one(value, torch.float32, device)
            else:
                fits = type(value) is Tensor and value.device == device and value.is_contiguous()
            if not fits:
                return False
        return True

    def _on_device(self, call: Call, device: torch.device) -> Call:
        """The call with its inputs on a device, and with fresh outputs there if theirs are not."""
        args = dict(call.args)
        for name, value in call.args.items():
            if not isinstance(value, Tensor):
                continue
            if name not in self.rule.scalars:
                args[name] = value.to(device).contiguous()
            elif value.is_cpu and device.type != "cpu":
                args[name] = float(value)  # copying it to a GPU would wait for the GPU
            elif value.numel() != 1:
                raise ValueError(f"{name} must be one number, not of shape {list(value.shape)}.")
            elif value.dtype is not torch.float32 or value.device != device:
                args[name] = value.detach().to(device, torch.float32)
        overflow, totals = (
            out if out is None or out.device == device else torch.zeros_like(out, device=device)
            for out in (call.overflow, call.totals)
        )
        return Call(args, None if call.skip is None else call.skip.to(device), overflow, totals)

    def _native(self, backend: Backend, columns: Sequence[Column], call: Call) -> None:
        whole = tabulate(columns, range(self._count_rows(columns)))
        for table in [whole] if whole else sort_rows(columns)[0]:
            self._launch(backend, table, columns, call)

    def _definition(self, columns: Sequence[Column], call: Call) -> None:
        apply_definition(self.rule, columns, call, range(self._count_rows(columns)))

    def _samples(self, device: torch.device) -> Iterator[tuple[list[Column], Call]]:
        dtypes = [torch.float16, torch.float32, torch.bfloat16]
        yield sample(self.rule, device, [17001, 1, 300, 45], dtypes, misaligned=[3])
        columns, call = sample(self.rule, device, [19], dtypes)
        columns[0][0][11] = torch.inf
        yield columns, call


def _is_one(value: Any, dtype: torch.dtype, device: torch.device) -> bool:
    plain = type(value) is Tensor
    return plain and value.dtype is dtype and value.numel() == 1 and value.device == device


def _is_plain(call: Call) -> bool:
    """Whether a kernel can take the addresses of a call's tensors."""
    for name, flag in (("skip", call.skip), ("overflow", call.overflow)):
        if flag is not None:
            check_flag(name, flag)
    values = (*call[1:], *call.args.values())
    return all(type(value) in PLAIN for value in values if isinstance(value, Tensor))
