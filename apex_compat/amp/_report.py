"""``amp.report()``: what amp has done so far."""

import itertools
import os
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from apex_compat import _kernels
from apex_compat._forward.process import process
from apex_compat._scope.sites import Repair, log
from apex_compat.amp import _report_page
from apex_compat.amp._amp_state import _amp_state
from apex_compat.amp._report_page import Curve, Table

_NAMES_SHOWN = 3
_WIDEST_COLUMN = 44


@dataclass(frozen=True)
class Report:
    """A snapshot. ``print`` it for tables, or `save` it as a web page.

    Attributes:
        opt_level: the level of the latest ``initialize``, or None.
        steps, skipped_steps: optimizer steps, and how many of them an overflow cancelled.
        dtypes: for each module's path, its class and the float dtypes of its first outputs.
        repairs: each op or custom Function that now runs in fp32, with its permanent fix.
        kernels: each kernel's backend and number of calls, and the reason if it fell back to torch.
        scales: for each loss id, the latest changes of its scale, as (backward pass, new scale).
        passes: for each loss id, its count of backward passes.
        problem: the latest warning about non-finite losses, or None.
    """

    opt_level: str | None
    steps: int
    skipped_steps: int
    dtypes: dict[str, tuple[str, tuple[str, ...]]]
    repairs: tuple[Repair, ...]
    kernels: tuple[_kernels.Usage, ...]
    scales: dict[int, tuple[tuple[int, float], ...]]
    passes: dict[int, int]
    problem: str | None

    def __str__(self) -> str:
        parts = [f"amp report: {self._summary()}", *self._problem_lines()]
        return "\n\n".join(parts + [_as_text(table) for table in self._tables()])

    __repr__ = __str__

    def html(self) -> str:
        """One self-contained page, with a plot of the loss scale."""
        curves = [Curve(f"loss {i}", points, self.passes[i]) for i, points in self.scales.items()]
        return _report_page.render(self._summary(), self.problem, curves, self._tables())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `html` to a file. If that fails, an earlier file stays as it was."""
        target = Path(path)
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot save the report: create the folder {target.parent}.")
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.write_text(self.html(), encoding="utf-8", errors="backslashreplace")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _summary(self) -> str:
        level = f"level {self.opt_level}" if self.opt_level else "no opt level set"
        return f"{level}, {self.steps} steps, {self.skipped_steps} skipped on overflow"

    def _problem_lines(self) -> list[str]:
        return [textwrap.fill(f"Problem: {self.problem}", 100)] if self.problem else []

    def _tables(self) -> list[Table]:
        return [
            Table(
                "Loss scale",
                ("loss", "passes", "now", "lowest", "highest", "latest changes (pass: scale)"),
                [self._scale_row(i, points) for i, points in self.scales.items()],
                "No loss has been scaled.",
            ),
            Table(
                "Repairs",
                ("module", "op", "cause", "permanent fix"),
                [(r.module, r.operation, r.cause, r.fix) for r in self.repairs],
                "None was needed.",
            ),
            Table(
                "Output dtypes",
                ("class", "dtype", "count", "modules"),
                self._dtype_rows(),
                "None seen.",
            ),
            Table(
                "Kernels",
                ("kernel", "backend", "calls", "why not compiled"),
                [(k.kernel, k.backend, str(k.calls), k.reason or "") for k in self.kernels],
                "None has run.",
            ),
        ]

    def _scale_row(self, loss_id: int, points: tuple[tuple[int, float], ...]) -> tuple[str, ...]:
        scales = [scale for _, scale in points]
        numbers = (loss_id, self.passes[loss_id], scales[-1], min(scales), max(scales))
        latest = ", ".join(f"{index}: {scale:.10g}" for index, scale in points[-_NAMES_SHOWN:])
        return (*(f"{number:.10g}" for number in numbers), latest)

    def _dtype_rows(self) -> list[tuple[str, ...]]:
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, (kind, dtypes) in self.dtypes.items():
            groups[kind, ", ".join(dtypes)].append(name)
        return [(*key, str(len(names)), _shortened(names)) for key, names in groups.items()]


def report() -> Report:
    """What ran in which dtype, what was repaired, which kernels ran, and how the scale moved."""
    journal = _amp_state.journal
    journal.flush()
    seen = [site for model in process.models for site in model if site.output_dtypes]
    losses = {i: history for i, history in sorted(journal.losses.items()) if history.changes}
    return Report(
        opt_level=_amp_state.opt_properties.opt_level if _amp_state.enabled else None,
        steps=journal.steps,
        skipped_steps=journal.skipped,
        dtypes={
            r.name: (r.label, tuple(sorted(str(d).removeprefix("torch.") for d in r.output_dtypes)))
            for r in seen
        },
        repairs=tuple(log.repairs.values()),
        kernels=tuple(_kernels.usage()),
        scales={i: tuple(history.changes) for i, history in losses.items()},
        passes={i: history.passes for i, history in losses.items()},
        problem=_amp_state.advice.latest,
    )


def _shortened(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _as_text(table: Table) -> str:
    if not table.rows:
        return f"{table.title}\n  {table.if_empty}"
    rows = [
        [
            textwrap.wrap(cell, _WIDEST_COLUMN, break_long_words=False, break_on_hyphens=False)
            for cell in row
        ]
        for row in (table.header, *table.rows)
    ]
    widths = [
        max(len(line) for cell in column for line in cell) for column in zip(*rows, strict=True)
    ]
    rows.insert(1, [["-" * width] for width in widths])
    lines = [
        "  ".join(map(str.ljust, line, widths)).rstrip()
        for row in rows
        for line in itertools.zip_longest(*row, fillvalue="")
    ]
    return "\n  ".join([table.title, *lines])
