"""The one owner of an optimizer's state under amp. docs/architecture.md has the table of states.

with scale_loss(loss, optimizers):     each.begin()
    backward()                         on an exception, each.abort()
                                       each.delay(), or unscale() for all together
optimizer.step()                       prepare_step(), the update, end_step()
optimizer.zero_grad()                  zero_grad()
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from apex_compat._update import gradients, replicas
from apex_compat._update.gradients import ScaledGradients
from apex_compat._update.guard import reads_half_gradients
from apex_compat._update.journal import Journal
from apex_compat._update.parameters import Parameters
from apex_compat._update.replicas import Replication
from apex_compat._update.scale import Check, ScaleSnapshot, move_scales, new_flag
from apex_compat._update.states import Delayed, Idle, Open, Passes, Ready, Scaled, State

_DROPPED = (
    "the gradients that a plain backward() gave the half weights are dropped, as in apex, because "
    "this step also has a pass through amp.scale_loss. (After delay_unscale, or with "
    "materialize_master_grads=False, they are divided by the loss scale instead.) To count them, "
    "put that backward() inside scale_loss too. If they are not meant to count, use "
    "torch.autograd.grad or call zero_grad()."
)


class Stepper:
    """amp's state for one optimizer, which the wrappers around that optimizer share.

    Args:
        loss_scale: "dynamic", or the fixed scale that it was set up with.
        peers: all steppers, which may share blocks and parameters with this one.
    """

    def __init__(self, loss_scale: Any, journal: Journal, peers: Iterable["Stepper"]) -> None:
        self.params = Parameters()
        self.loss_scale = loss_scale
        self._journal, self._peers = journal, peers
        self._state: State = Idle(shared=True)

    @property
    def state(self) -> State:
        return self._state

    # A scaled pass

    def begin(self, snapshot: ScaleSnapshot, claimed: set[int] | None = None) -> None:
        """Set earlier gradients aside for a new pass, or keep them if they are still scaled.

        Args:
            claimed: if optimizers share the pass, the ids of the parameters that one of them
                already unscales. This call adds its own.
        """
        params = self.params
        params.refresh()
        replication = replicas.replication_of(params.in_model())
        self._drop_or_unscale_earlier(snapshot, replication)
        before, scaled = self._state, ScaledGradients(*params.unclaimed(claimed), snapshot.value)
        passes = Passes(recheck=before.recheck) if isinstance(before, Idle) else before.passes
        if isinstance(before, Scaled):
            scaled.keep_delayed(before.snapshot.value)
        elif replication.shards or (passes.local and not replication.local):
            scaled.scale_earlier()
            passes = replace(passes, local=False)
        else:
            scaled.set_earlier_aside(copy=replication.overwrites)
        self._state = Open(passes, snapshot, scaled, replication, before)

    def is_in(self, snapshot: ScaleSnapshot) -> bool:
        """Whether the model still holds the scaled gradients of that block."""
        return isinstance(self._state, Scaled) and self._state.snapshot is snapshot

    def abort(self) -> None:
        """After an exception, restore the state and the gradients from before the block."""
        state = self._state
        assert isinstance(state, Open)
        state.gradients.undo()
        self._state = state.before
        if isinstance(state.before, Ready):
            self._state = replace(state.before, had_gradients=self.params.has_gradients())

    def delay(self) -> None:
        """Leave the gradients scaled, for a later pass or for a block around this one."""
        state = self._state
        assert isinstance(state, Open)
        state.gradients.delay()
        delayed = Delayed(state.passes, state.snapshot, state.gradients, state.replication)
        self._state = state.before if isinstance(state.before, Open) else delayed

    @staticmethod
    def unscale(block: Sequence["Stepper"], overflow: Tensor | None) -> list[Check]:
        """End a block for all its optimizers. If ``overflow`` gets set, they all skip.

        Returns their overflow checks that have yet to update a scale, including this pass's.
        """
        states = [state for each in block if isinstance(state := each._state, Scaled)]
        halves = [each._unscale(state, overflow) for each, state in zip(block, states, strict=True)]
        check = None
        if overflow is not None:  # only now has every optimizer of the block set the flag
            replicas.share_overflow(overflow, [g for s in states for g in s.replication.shards])
            check = Check.of(states[0].snapshot, overflow)
        uncounted: list[Check] = []
        for each, state, half in zip(block, states, halves, strict=True):
            passes = state.passes.after(check, local=state.replication.local)
            averaged = state.replication.wrapped and not passes.local
            each._state = Ready(passes, each.params.has_gradients(), averaged, half)
            uncounted += passes.uncounted
            if each.params.wrapped:
                each.params.pairs.hand_out()
        return uncounted

    def unscale_as(self, scale: float, overflow: Tensor | None) -> None:
        """End the pass with the scale and the flag that the script gives."""
        if isinstance(self._state, Scaled):
            self._state.gradients.scale = scale
            for check in self.unscale([self], overflow):
                check.counted = True  # such a script moves the scale itself

    def materialize(self) -> None:
        """Give the masters the gradients that ``materialize_master_grads=False`` left out."""
        if isinstance(state := self._state, Ready) and state.unmaterialized is not None:
            half = state.unmaterialized
            gradients.add_to_masters(half.weights, half.masters, half.scale, None)
            self._state = replace(state, unmaterialized=None)

    def _drop_or_unscale_earlier(self, snapshot: ScaleSnapshot, replication: Replication) -> None:
        """Before a pass, drop or unscale the earlier gradients that it cannot add to."""
        state, params = self._state, self.params
        if isinstance(state, Open):
            return
        self._warn_of_plain_backward()
        if isinstance(state, Idle):
            params.plain.clear_given()
            if state.shared and not params.has_gradients():
                gradients.clear(params.pairs.masters)
        elif isinstance(state, Ready):
            self.materialize()
            # model.zero_grad() leaves master gradients, as in apex. Drop them if they overflowed.
            zeroed = state.had_gradients and not params.has_gradients()
            if zeroed and (not params.pairs.masters or self.will_skip()):
                self.zero_grad()
        elif (
            state.snapshot.scaler is not snapshot.scaler
            or (state.passes.local and not replication.local)
            # The CPU cannot add sparse half gradients.
            or any(grad.is_sparse for grad in gradients.grads_of(params.in_model()))
        ):
            self._unscale_block_of(state)
            self.materialize()

    def _unscale(self, state: Scaled, overflow: Tensor | None) -> ScaledGradients | None:
        scaled = state.gradients
        if isinstance(state, Open):  # step() was called inside the scale_loss block
            self.params.plain.scaled_pass_ends(mine=True)
        if reads_half_gradients(self.params.optimizers) and scaled.only_check(overflow):
            return scaled
        scaled.unscale(overflow)
        return None

    def _unscale_block_of(self, state: Scaled) -> None:
        block = [peer for peer in self._peers if peer.is_in(state.snapshot)]
        self.unscale(block, state.snapshot.new_flag())

    def _warn_of_plain_backward(self) -> None:
        grads = gradients.grads_of(self.params.plain.pop_reached())
        if grads and _DROPPED not in self._journal.warned and not gradients.all_zero(grads):
            self._journal.warn(_DROPPED)

    # Between the passes and the step

    def hand_out_masters(self) -> None:
        """Bring the masters' gradients up to date, since the script may read or edit them."""
        # In Ready, the pass has just checked the layouts, and the step checks them again.
        self.params.refresh(layouts=not isinstance(self._state, Ready))
        self.params.pairs.hand_out()
        self.materialize()
        if isinstance(self._state, Idle):
            self.params.plain.give_to_masters(self.params.pairs.weights)

    def will_skip(self) -> bool:
        """Whether an overflow flag is set. This waits for the device."""
        return not isinstance(self._state, Idle) and any(self._state.passes.read())

    def set_skip(self, skip: bool) -> None:
        """Overrule the overflow flags."""
        if isinstance(self._state, Idle) and not skip:
            return
        state = Ready(Passes()) if isinstance(self._state, Idle) else self._state
        overflows = {0: new_flag("cpu") + 1} if skip else {}
        self._state = replace(state, passes=replace(state.passes, overflows=overflows))

    def zero_grad(self) -> None:
        """Forget the passes so far, and with them a pending skip."""
        if isinstance(state := self._state, Idle):
            self._forget(frozenset(), state.recheck)
        else:
            self._forget(frozenset(), state.passes.recheck or bool(state.passes.overflows))

    # The step

    def prepare_step(self) -> Ready:
        """Give the optimizer unscaled gradients and their overflow flags, from any state."""
        if isinstance(self._state, Scaled):
            self._unscale_block_of(self._state)
        self.params.refresh()
        state = self._state
        if isinstance(state, Idle):
            self.params.plain.give_to_masters(self.params.pairs.weights)
            state = Ready(Passes(recheck=True))
        assert isinstance(state, Ready)
        self._warn_of_plain_backward()
        for loss_id, scale_state in move_scales(state.passes.uncounted):
            self._journal.dynamic_pass(loss_id, scale_state)
        # An all-reduce that is written by hand may have brought in another rank's overflow.
        unchecked = state.passes.recheck or (replicas.distributed() and not state.averaged)
        if unchecked and self.loss_scale == "dynamic" and (held := self.params.held()):
            self.materialize()
            state, overflow = replace(state, unmaterialized=None), new_flag(held[0].device)
            gradients.check_finite(held, overflow)
            replicas.share_overflow(overflow, replicas.replication_of(held).shards)
            state = replace(state, passes=state.passes.with_overflow(overflow))
        self._state = state
        return state

    def end_step(self, passes: Passes, flags: Tensor | list[int] | None) -> None:
        """Go to Idle. ``flags`` are those of ``passes``, on the device or already read."""
        waiting = (p for p in self._peers if p is not self and not isinstance(p.state, Idle))
        shared = (key for peer in waiting for key in peer.params.model_weights)
        self._forget(frozenset(shared if self.params.model_weights else ()), recheck=False)
        self._journal.step(list(passes.overflows), flags)

    def _forget(self, keep: frozenset[int], recheck: bool) -> None:
        """Drop the masters' gradients, except those in ``keep``, which another optimizer needs."""
        masters, weights = self.params.pairs.masters, self.params.pairs.weights
        gradients.clear([m for m in masters if id(m) not in keep] if keep else masters)
        self.params.plain.forget(weights)
        state = self._state
        if isinstance(state, Open):
            state.gradients.forget_earlier()
            before = state.before if isinstance(state.before, Open) else Idle()
            self._state = replace(state, passes=Passes(recheck=recheck), before=before)
        else:
            self._state = Idle(recheck, shared=not keep.isdisjoint(self.params.model_weights))
        if self.params.wrapped:
            self.params.pairs.hand_out()
