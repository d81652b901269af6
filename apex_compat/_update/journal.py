"""The history behind the report and the warnings, read from the device without waiting."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from apex_compat._update.readback import Readback, capturing
from apex_compat._update.scale import float_from_bits

MAX_CHANGES = 4096


@dataclass
class ScaleHistory:
    """One loss's passes.

    Attributes:
        changes: the latest (pass, scale) at which the scale took a new value.
        bad_losses: how many of the latest losses in a row were not finite.
        overflows: how many of the latest passes in a row overflowed.
    """

    passes: int = 0
    bad_losses: int = 0
    overflows: int = 0
    changes: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=MAX_CHANGES))

    @property
    def scale(self) -> float:
        return self.changes[-1][1] if self.changes else math.nan

    def note_scale(self, scale: float) -> None:
        if not self.changes or self.scale != scale:
            self.changes.append((self.passes, scale))


class Journal:
    """Records passes and steps in order, each as soon as its numbers have reached the host.

    Args:
        on_skip: told the loss id that caused a skipped step, and that loss's scale.
        on_pass: told a loss id and its history after each pass.
    """

    def __init__(
        self,
        on_skip: Callable[[int, float], None],
        on_pass: Callable[[int, ScaleHistory], None],
    ) -> None:
        self.steps = 0
        self.skipped = 0
        self.losses: dict[int, ScaleHistory] = {}
        self._on_skip, self._on_pass = on_skip, on_pass
        self.warned: set[str] = set()
        self._waiting: deque[tuple[Readback, Callable[[list[int]], None]]] = deque()

    def warn(self, message: str) -> None:
        """Give each warning once."""
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(f"apex_compat: {message}", stacklevel=2)

    def host_step(self, scale: float, skipped: bool) -> None:
        """Note a step of an FP16_Optimizer, which has one loss and prints its own lines."""
        self.flush()
        history = self._history(0)
        history.passes += 1
        history.note_scale(scale)
        self.steps, self.skipped = self.steps + 1, self.skipped + skipped

    def scale_set(self, loss_id: int, scale: float) -> None:
        self.flush()
        self._history(loss_id).note_scale(scale)
        self._history(loss_id).overflows = 0  # the earlier ones were at another scale

    def dynamic_pass(
        self, loss_id: int, state: torch.Tensor, loss: torch.Tensor | None = None
    ) -> None:
        """``loss`` is given if the scale's state has not counted it."""

        def take(values: list[int]) -> None:
            bits, _, bad_losses, overflowed, *loss_bits = values
            bad_losses = self._bad_losses(loss_id, *loss_bits) if loss_bits else bad_losses
            self._count_pass(loss_id, float_from_bits(bits), bad_losses, bool(overflowed))

        if loss is not None:
            state = torch.cat([state, loss.view(1).view(torch.int32).to(state.device)])
        self._expect(state, take)

    def static_pass(self, loss_id: int, scale: float, loss: torch.Tensor) -> None:
        def take(values: list[int]) -> None:
            self._count_pass(loss_id, scale, self._bad_losses(loss_id, values[0]), False)

        self._expect(loss.view(1).view(torch.int32), take)

    def step(self, loss_ids: Sequence[int], flags: torch.Tensor | list[int] | None) -> None:
        """Note a step that is skipped if any of ``flags``, one for each loss id, is set."""

        def take(values: list[int]) -> None:
            if any(values):
                self.skipped += 1
                loss_id = next(i for i, flag in zip(loss_ids, values, strict=True) if flag)
                self._on_skip(loss_id, self._history(loss_id).scale)

        self.steps += 1
        if isinstance(flags, torch.Tensor):
            self._expect(flags, take)
        elif flags and any(flags):  # the host has read them, so flushing does not wait
            self.flush()
            take(flags)

    def flush(self) -> None:
        """Wait for the numbers that the device has yet to send."""
        while self._waiting:
            self._take_next()

    def _expect(self, source: torch.Tensor, take: Callable[[list[int]], None]) -> None:
        if capturing(source.device):
            return
        self._waiting.append((Readback(source), take))
        while self._waiting and self._waiting[0][0].ready():
            self._take_next()

    def _take_next(self) -> None:
        readback, take = self._waiting.popleft()
        take(readback.values())

    def _bad_losses(self, loss_id: int, loss_bits: int) -> int:
        finite = math.isfinite(float_from_bits(loss_bits))
        return 0 if finite else self._history(loss_id).bad_losses + 1

    def _count_pass(self, loss_id: int, scale: float, bad_losses: int, overflowed: bool) -> None:
        history = self._history(loss_id)
        history.passes += 1
        history.note_scale(scale)
        history.bad_losses, history.overflows = bad_losses, (history.overflows + 1) * overflowed
        self._on_pass(loss_id, history)

    def _history(self, loss_id: int) -> ScaleHistory:
        if loss_id not in self.losses:
            self.losses[loss_id] = ScaleHistory()
        return self.losses[loss_id]
