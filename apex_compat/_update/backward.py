"""A scaled backward pass for one or more optimizers: what ``amp.scale_loss`` does."""

from collections.abc import Iterable, Sequence

import torch

from apex_compat._update import gradients
from apex_compat._update.accumulator import Loss
from apex_compat._update.journal import Journal
from apex_compat._update.scale import LossScale, new_flag
from apex_compat._update.stepper import Stepper


class ScaledPass:
    """Begins when built, and ends with `abort`, `delay` or `unscale`.

    Args:
        steppers: the optimizers whose gradients are to be unscaled.
        everyone: all optimizers, since the pass may leave scaled gradients with others too.
    """

    def __init__(
        self,
        loss: torch.Tensor,
        loss_id: int,
        scaler: LossScale,
        steppers: Sequence[Stepper],
        everyone: Iterable[Stepper],
        journal: Journal,
    ) -> None:
        loss = loss if loss.dtype is torch.float32 else loss.float()
        scale = scaler.snapshot(loss.device)
        if isinstance(scale, torch.Tensor) and scale.device != loss.device:
            scale = scale.to(loss.device)
        self._total = loss.detach() if loss.numel() == 1 else loss.detach().sum()
        self._loss = Loss.now(loss_id, scaler)
        self._journal = journal
        self._accumulators = [stepper.gradients for stepper in steppers]
        self._bystanders = [
            (weights, gradients.stamps(weights))
            for other in everyone
            if other not in steppers and (weights := other.params.half_weights())
        ]
        self.scaled_loss = loss * scale
        claimed: set[int] | None = set() if len(steppers) > 1 else None
        for accumulator in self._accumulators:
            accumulator.begin_pass(self._loss, scale, claimed)

    def abort(self) -> None:
        self.delay()
        for accumulator in self._accumulators:
            accumulator.abort_pass()

    def delay(self) -> None:
        """Leave the gradients scaled, for a later pass to add to."""
        for accumulator in self._accumulators:
            accumulator.in_block = False
        for weights, before in self._bystanders:
            gradients.mark_changed_as_scaled(weights, before)

    def unscale(self, update_scale: bool) -> None:
        self.delay()
        loss, scaler = self._loss, self._loss.scaler
        overflow = new_flag(self._total.device) if scaler.dynamic else None
        for accumulator in self._accumulators:
            accumulator.end_pass(overflow)
        if overflow is None:
            if update_scale:
                scaler.update()
            self._journal.static_pass(loss.id, scaler.value, self._total)
            return
        # Ranks must keep equal scales, so a pass that they do not share must not move it.
        if not update_scale or any(accumulator.local for accumulator in self._accumulators):
            scaler.overflow = overflow
            for accumulator in self._accumulators:
                accumulator.count_later(loss, overflow)
            return
        for accumulator in self._accumulators:
            overflow = accumulator.with_uncounted(loss, overflow)
        scaler.overflow = overflow
        # For the same reason a rank's own loss must have no say in it.
        shared = any(accumulator.shared for accumulator in self._accumulators)
        state = scaler.update(None if shared else self._total)
        assert state is not None
        self._journal.dynamic_pass(loss.id, state, self._total if shared else None)
