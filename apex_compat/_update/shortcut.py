"""Skipping the upkeep of masters for as long as nobody looks at them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from apex_compat import _torch_support
from apex_compat._kernels import step as kernels
from apex_compat._update import gradients
from apex_compat._update.gradients import Scale
from apex_compat._update.tripwire import Tripwire


class Deferred(NamedTuple):
    """Half gradients that are checked but not unscaled, with the masters that they belong to."""

    masters: Sequence[Tensor]
    grads: list[Tensor]
    scale: Scale


class Shortcut:
    """Lets a fused optimizer read the half gradients, and find edited weights by itself.

    Then no master gradient is written and no fingerprint is taken. That is sound only while the
    masters and the half gradients are left alone, so they are under a tripwire. The first use of
    one, by clipping for instance, makes up what was skipped and ends the shortcut for good.
    The results are the same either way.

    Args:
        resume_upkeep: a bound method that carries edits of the weights into the masters.
    """

    def __init__(self, resume_upkeep: Callable[[], None]) -> None:
        self.allowed = _torch_support.replay.works  # amp must hear of later backward passes
        self.deferred: Deferred | None = None
        self._resume_upkeep = resume_upkeep
        self._on_masters, self._on_grads = Tripwire(self.end), Tripwire(self.end)
        self.active = False

    def begin(self, masters: Sequence[Tensor]) -> bool:
        """Call when the masters have no gradients, and only the weights can have been edited."""
        self.active = self.allowed and self._on_masters.arm(masters)
        return self.active

    def defer(
        self,
        weights: Sequence[Tensor],
        masters: Sequence[Tensor],
        scale: Scale,
        flag: Tensor | None,
    ) -> bool:
        """Only check the weights' gradients, if that will do. False if they must be unscaled."""
        if not self.active or self.deferred is not None:
            return False
        grads = gradients.grads_of(weights)
        if not gradients.all_plain(grads):
            return False
        if len(grads) < len(weights):
            masters = [m for m, w in zip(masters, weights, strict=True) if w.grad is not None]
        if flag is not None:
            kernels.check_finite(grads, flag)
        gradients.mark_as_scaled(grads)
        self._on_grads.arm(grads)
        self.deferred = Deferred(masters, grads, scale)
        return True

    def take(self) -> Deferred | None:
        """For the step, which is about to use them and the masters. It must `begin` again."""
        deferred = self.drop_gradients()
        self._on_masters.disarm()
        self.active = False
        return deferred

    def drop_gradients(self) -> Deferred | None:
        deferred, self.deferred = self.deferred, None
        self._on_grads.disarm()
        return deferred

    def suspend(self) -> None:
        """Give the masters their gradients. The caller sees to edits of the weights."""
        if (deferred := self.take()) is not None:
            gradients.unscale_into(*deferred)

    def end(self) -> None:
        self.allowed = False
        if self.active:
            self.suspend()
            self._resume_upkeep()
