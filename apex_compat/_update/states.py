"""The states of an optimizer under amp, each with its data. `stepper` moves between them."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from apex_compat._update.gradients import ScaledGradients
from apex_compat._update.readback import Readback
from apex_compat._update.replicas import Replication
from apex_compat._update.scale import Check, ScaleSnapshot, either


@dataclass(frozen=True, eq=False)
class Passes:
    """What is known of the passes that have been unscaled since the last step.

    Attributes:
        overflows: a flag on the device for each loss id. Any that is set skips the step.
        uncounted: the overflow checks that may have yet to update their loss scale.
        local: whether the totals include a pass that has not been averaged across ranks.
        recheck: whether the flag of an earlier pass was dropped. The script may have kept its
            gradients, so the step must check them all.
        identity: stays the same object until the gradients are stepped or zeroed.
    """

    overflows: dict[int, Tensor] = field(default_factory=dict)
    uncounted: tuple[Check, ...] = ()
    local: bool = False
    recheck: bool = False
    identity: object = field(default_factory=object)

    def after(self, check: Check | None, local: bool) -> "Passes":
        """These passes and a new one, whose overflow check is ``check``."""
        if check is None:
            return replace(self, local=self.local or local)
        flag = either(check.flag, self.overflows.get(check.loss_id))
        uncounted = (*(each for each in self.uncounted if not each.counted), check)
        overflows = self.overflows | {check.loss_id: flag}
        return Passes(overflows, uncounted, self.local or local, self.recheck, self.identity)

    def with_overflow(self, flag: Tensor) -> "Passes":
        """These passes with one more overflow flag, from a check of all the gradients."""
        loss_id = next(iter(self.overflows), 0)
        flag = either(flag, self.overflows.get(loss_id))
        return replace(self, overflows=self.overflows | {loss_id: flag})

    def read(self) -> list[int]:
        """The flags' values. This waits for the device."""
        flags = self.stacked()
        return [] if flags is None else Readback(flags, wait=True).values()

    def stacked(self) -> Tensor | None:
        """The flags in the order of their losses, or None if nothing was checked."""
        flags = list(self.overflows.values())
        if len(flags) < 2:
            return flags[0] if flags else None
        return torch.cat([flag.to(flags[0].device) for flag in flags])


@dataclass(frozen=True, eq=False)
class Idle:
    """No scaled pass has run since the last step or ``zero_grad``.

    Attributes:
        recheck: see `Passes`.
        shared: whether the masters may hold gradients that were left for another optimizer.
    """

    recheck: bool = False
    shared: bool = False


@dataclass(frozen=True, eq=False)
class Scaled:
    """The model holds scaled gradients, in `Open` and in `Delayed`.

    Attributes:
        snapshot: their scale. The optimizers of one ``scale_loss`` block share this very object.
    """

    passes: Passes
    snapshot: ScaleSnapshot
    gradients: ScaledGradients
    replication: Replication


@dataclass(frozen=True, eq=False)
class Open(Scaled):
    """Inside ``scale_loss``. ``gradients`` keeps the earlier totals, to add or to restore."""

    before: "State"


class Delayed(Scaled):
    """After a pass with ``delay_unscale``."""


@dataclass(frozen=True, eq=False)
class Ready:
    """The optimizer's parameters hold the unscaled totals.

    Attributes:
        had_gradients: whether the model had gradients when the last pass ended. If it has none
            later, the script has called ``model.zero_grad()``.
        averaged: whether a data-parallel wrapper has averaged the gradients across ranks.
        unmaterialized: with ``materialize_master_grads=False``, the pass whose half gradients are
            checked but still scaled, for the optimizer to read from the model.
    """

    passes: Passes
    had_gradients: bool = False
    averaged: bool = False
    unmaterialized: ScaledGradients | None = None


State = Idle | Open | Delayed | Ready
