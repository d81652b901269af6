"""One optimizer's gradients, from the first backward pass to the step that uses them."""

import enum
import warnings
from dataclasses import dataclass

from torch import Tensor

from apex_compat._kernels import step as kernels
from apex_compat._update import gradients, replicas
from apex_compat._update.flags import SkipFlags, either
from apex_compat._update.gradients import Scale, ScaledGradients
from apex_compat._update.journal import Journal
from apex_compat._update.parameters import Parameters
from apex_compat._update.scale import LossScale, new_flag


class Stage(enum.Enum):
    CLEARED = "no scaled pass since the last step or zero_grad"
    SCALED = "inside scale_loss, or after delay_unscale: the model holds scaled gradients"
    UNSCALED = "the optimizer's parameters hold the unscaled total"


@dataclass(frozen=True)
class Loss:
    """A scaler at one moment, and its number."""

    id: int
    scaler: LossScale
    changes: int

    @classmethod
    def now(cls, loss_id: int, scaler: LossScale) -> "Loss":
        return cls(loss_id, scaler, scaler.changes)

    @property
    def is_current(self) -> bool:
        return self.changes == self.scaler.changes


class Accumulator:
    """Collects an optimizer's gradients over any number of passes, with their overflow flags.

    Attributes:
        local: whether the total includes passes that have not been averaged across ranks.
        shared: whether a data-parallel wrapper averages these gradients.
        in_block: whether a ``scale_loss`` block is open.
        plain_backward: whether a backward pass outside any block has run since the last reset.
    """

    def __init__(self, params: Parameters, journal: Journal) -> None:
        self.params, self.journal = params, journal
        self.stage = Stage.CLEARED
        self.skip = SkipFlags()
        self.local = self.shared = self.in_block = self.plain_backward = False
        self._open: tuple[ScaledGradients, Loss] | None = None
        self._can_discard = False
        self._stage_before = Stage.CLEARED
        self._pass_is_local = False
        self._uncounted: dict[Loss, Tensor] = {}

    def begin_pass(self, loss: Loss, scale: Scale, claimed: set[int] | None) -> None:
        """Make room for scaled gradients, or go on adding to those of a delayed pass.

        Args:
            claimed: when optimizers share a pass, the ids of the parameters already seen to.
        """
        params = self.params
        params.refresh()
        if self.stage is not Stage.CLEARED and self._abandoned():
            gradients.clear(params.masters)
            self.reset()
        if self.stage is Stage.CLEARED and self.plain_backward:
            self.take_plain_gradients()
        wrappers = replicas.wrappers_around(params.weights, params.own)
        reduces = all(map(replicas.will_reduce, wrappers))
        if self._open is not None and (self._open[1] != loss or (self.local and reduces)):
            self._unscale_delayed()
        self._pass_is_local, self._can_discard = not reduces, False
        self.shared, self.in_block = bool(wrappers), True
        if self._open is not None:
            return
        scaled = ScaledGradients(*self._unclaimed(claimed), scale, params.buffers.allocate)
        if self.local and reduces:
            scaled.scale_earlier()
            self.local = False
        else:
            scaled.set_earlier_aside(copy=any(map(replicas.writes_into_gradients, wrappers)))
            self._can_discard = True
        self._open, self._stage_before, self.stage = (scaled, loss), self.stage, Stage.SCALED

    def abort_pass(self) -> None:
        """After an exception. Gradients that the pass was adding to are kept, still scaled."""
        if self._open is not None and self._can_discard:
            self._open[0].discard()
            self._open, self.stage = None, self._stage_before

    def end_pass(self, overflow: Tensor | None, scale: Scale | None = None) -> None:
        """Unscale, and skip the next step if ``overflow`` gets set."""
        if self._open is None:
            return
        (scaled, loss), self._open = self._open, None
        scaled.scale = scaled.scale if scale is None else scale
        if self.params.shortcut.defer(scaled.weights, scaled.masters, scaled.scale, overflow):
            scaled.unscale_own(overflow)
        else:
            scaled.unscale(overflow)
        self.stage = Stage.UNSCALED
        self.local = self.local or self._pass_is_local
        if overflow is not None:
            self.skip.add(loss.id, overflow)

    def count_later(self, loss: Loss, overflow: Tensor) -> None:
        """Keep a flag for the next pass that updates this scaler, or else for the step."""
        self._uncounted = {k: flag for k, flag in self._uncounted.items() if k.is_current}
        self._uncounted[loss] = either(overflow, self._uncounted.get(loss))

    def with_uncounted(self, loss: Loss, overflow: Tensor) -> Tensor:
        return either(overflow, self._uncounted.pop(loss, None))

    def finish(self, checked: bool) -> None:
        """Before a step: leave unscaled gradients with the optimizer, however they were made.

        Args:
            checked: whether non-finite gradients are to be skipped.
        """
        if self.stage is Stage.CLEARED:
            self.params.refresh()
        if self._open is not None:
            self._unscale_delayed()
        for loss, overflow in self._uncounted.items():
            if loss.is_current:  # or else the script has updated the scaler itself
                loss.scaler.overflow = overflow
                if (state := loss.scaler.update()) is not None:
                    self.journal.dynamic_pass(loss.id, state)
        self._uncounted.clear()
        plain = self.stage is Stage.CLEARED
        if plain:
            self.take_plain_gradients()
        elif not self.params.shortcut.active:
            self._warn_if_model_gradients_changed()
        # An all-reduce written by hand may have brought in another rank's overflow.
        if checked and (plain or replicas.distributed()):
            self._check_again()

    def reset(self) -> None:
        """Forget the passes so far, and with them a pending skip."""
        if self.in_block and self._open is not None:  # zero_grad inside scale_loss
            self._open[0].forget_earlier()
            self._stage_before = Stage.CLEARED
        else:
            self.stage, self._open = Stage.CLEARED, None
        self.local = self.plain_backward = False
        self.params.shortcut.drop_gradients()
        self.skip.clear()
        self._uncounted.clear()

    def _unscale_delayed(self) -> None:
        assert self._open is not None
        scaled, loss = self._open
        overflow = new_flag(scaled.scale.device) if isinstance(scaled.scale, Tensor) else None
        self.end_pass(overflow)
        if overflow is not None:
            self.count_later(loss, overflow)

    def _unclaimed(
        self, claimed: set[int] | None
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        params = self.params
        if claimed is None:
            return params.weights, params.masters, params.own
        masters = [master for master in params.masters if id(master) not in claimed]
        own = [param for param in params.own if id(param) not in claimed]
        claimed.update(map(id, masters + own))
        return [params.model_weights[id(master)] for master in masters], masters, own

    def _abandoned(self) -> bool:
        """Whether the script has dropped the passes so far, as by ``model.zero_grad()``."""
        params = self.params
        if any(param.grad is not None for param in params.own):
            return False
        if self._open is None and not any(master.grad is not None for master in params.masters):
            return True
        # That leaves the masters their gradients, as in apex. If those overflowed, they are no use.
        in_model = any(weight.grad is not None for weight in params.weights)
        return not in_model and (self._open is not None or self.skip.read())

    def take_plain_gradients(self) -> None:
        """The script called ``loss.backward()`` itself, so the half gradients are not scaled."""
        weights, masters = [], []
        for weight, master in zip(self.params.weights, self.params.masters, strict=True):
            if (grad := weight.grad) is None or gradients.is_left_from_scaled_pass(grad):
                continue
            # One that was scaled and has changed since may only have been clipped.
            if self.plain_backward or not gradients.was_ever_scaled(grad):
                weights.append(weight)
                masters.append(master)
        gradients.clear(masters)  # autograd has been keeping the total in the half gradients
        gradients.add_to_masters(weights, masters, 1.0, None, self.params.buffers.allocate)

    def _warn_if_model_gradients_changed(self) -> None:
        # Clipping touches them all, so both ends are sample enough.
        weights = self.params.weights
        sample = gradients.grads_of(weights[:2] + weights[-2:])
        if not all(map(gradients.is_left_from_scaled_pass, sample)):
            warnings.warn(
                "apex_compat: the gradients of model.parameters() changed after scale_loss, which "
                "has no effect. With master weights they are still scaled, and the optimizer does "
                "not read them. Clip or edit those of amp.master_params(optimizer).",
                stacklevel=5,
            )

    def _check_again(self) -> None:
        params = self.params
        grads = gradients.grads_of(params.own + ([] if params.shortcut.active else params.masters))
        if grads:
            overflow = new_flag(grads[0].device)
            kernels.check_finite(grads, overflow)
            self.skip.add(next(iter(self.skip.loss_ids), 0), overflow)
