"""One ``scale_loss`` block, for all the optimizers that it was given."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from apex_compat._update.journal import Journal
from apex_compat._update.scale import LossScale, ScaleSnapshot, is_same_scale, move_scales
from apex_compat._update.states import Open
from apex_compat._update.stepper import Stepper


class ScaledPass:
    """A pass begins when this is built, and ends with `abort`, `delay` or `unscale`.

    Args:
        steppers: the optimizers whose gradients are to be unscaled.
        everyone: all optimizers, since the pass may leave scaled gradients with others too.
    """

    def __init__(
        self,
        loss: Tensor,
        loss_id: int,
        scaler: LossScale,
        steppers: Sequence[Stepper],
        everyone: Iterable[Stepper],
        journal: Journal,
    ) -> None:
        loss = loss if loss.dtype is torch.float32 else loss.float()
        self._total = loss.detach() if loss.numel() == 1 else loss.detach().sum()
        self._snapshot = ScaleSnapshot(loss_id, scaler, scaler.snapshot(loss.device))
        self._steppers, self._journal = steppers, journal
        for stepper in steppers:
            _check_nesting(stepper, self._snapshot)
        self._others = [s for s in everyone if s not in steppers and not isinstance(s.state, Open)]
        scale = self._snapshot.value
        self.scaled_loss = loss * (scale.to(loss.device) if isinstance(scale, Tensor) else scale)
        for other in self._others:
            other.materialize()  # this pass may overwrite the half gradients that its step needs
            other.params.plain.scaled_pass_begins()
        claimed: set[int] | None = set() if len(steppers) > 1 else None
        try:
            for stepper in steppers:
                stepper.begin(self._snapshot, claimed)
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        for stepper in self._close():
            stepper.abort()

    def delay(self) -> None:
        """Leave the gradients scaled, for a later pass to add to."""
        for stepper in self._close():
            stepper.delay()

    def unscale(self, move_scale: bool) -> None:
        block, replications = [], []
        for stepper in self._close():
            state = stepper.state
            assert isinstance(state, Open)
            if isinstance(state.before, Open):  # the block around this one will unscale
                stepper.delay()
            else:
                block.append(stepper)
                replications.append(state.replication)
        if self._steppers and not block:
            return
        snapshot, overflow = self._snapshot, self._snapshot.new_flag()
        uncounted = Stepper.unscale(block, overflow)
        if overflow is None:
            if move_scale:
                snapshot.scaler.update()
            self._journal.static_pass(snapshot.loss_id, snapshot.scaler.value, self._total)
            return
        snapshot.scaler.overflow = overflow
        # All ranks must keep the same scale, so a pass under no_sync() does not move it. Nor does
        # a pass under FSDP, which may hold earlier gradients at this scale in its own buffers.
        if move_scale and not any(each.local or each.shards for each in replications):
            # Losses differ between ranks, so a shared scale does not look at them.
            shared = any(each.wrapped for each in replications)
            checks = [check for check in uncounted if check.scaler is snapshot.scaler]
            for loss_id, scale_state in move_scales(checks, None if shared else self._total):
                self._journal.dynamic_pass(loss_id, scale_state, self._total if shared else None)

    def _close(self) -> list[Stepper]:
        """The optimizers that are still in the block: a step inside it has ended it for some."""
        for other in self._others:
            other.params.plain.scaled_pass_ends(mine=False)
        for stepper in self._steppers:
            stepper.params.plain.scaled_pass_ends(mine=True)
        return [stepper for stepper in self._steppers if stepper.is_in(self._snapshot)]


def _check_nesting(stepper: Stepper, inner: ScaleSnapshot) -> None:
    if isinstance(stepper.state, Open) and not is_same_scale(
        stepper.state.snapshot.value, inner.value
    ):
        raise RuntimeError(
            f"amp.scale_loss with loss_id={inner.loss_id} was entered inside a block that has the "
            "same optimizer and another loss scale, so their gradients could not be told apart. "
            "End the first block before the second begins."
        )
