"""Step counts that leave out skipped steps, without waiting to learn which ones were skipped."""

import operator
from collections import deque
from typing import Any

import torch

from .._update.readback import Readback


class StepCounts:
    """Keeps the Python int ``counter["step"]`` of groups or of parameters.

    Each step is counted at once. If its flag later turns out to have been set, it is taken back.
    Until then `offset` holds the difference on the device, for the kernels to add.
    """

    def __init__(self) -> None:
        self._counters: list[dict[str, Any]] = []
        self._in_flight: deque[Readback] = deque()
        self.offset: torch.Tensor | None = None

    def advance(self, counters: list[dict[str, Any]], skip: torch.Tensor | None) -> None:
        """Count a step that the device skips if ``skip``, an int32 that is 0 or 1, is set."""
        # One offset serves all counters, so it must be zero whenever the set of them changes.
        same = len(counters) == len(self._counters) and all(
            map(operator.is_, counters, self._counters)
        )
        self._catch_up(wait=not same)
        self._counters = counters
        self._add(1)
        if skip is None or not counters:
            return
        flag = Readback(skip)
        if flag.ready():
            self._add(-bool(flag.values()[0]))
            return
        self._in_flight.append(flag)
        self.offset = -skip if self.offset is None else self.offset - skip

    def settle(self) -> None:
        """Wait until every count is exact."""
        self._catch_up(wait=True)

    def _catch_up(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0].ready()):
            if self._in_flight.popleft().values()[0]:
                assert self.offset is not None
                self._add(-1)
                self.offset = self.offset + 1
        if not self._in_flight:
            self.offset = None

    def _add(self, steps: int) -> None:
        for counter in self._counters if steps else ():
            counter["step"] = counter.get("step", 0) + steps
