"""An optimizer step under amp: skipping it, and carrying its result into the model."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from apex_compat import _torch_private
from apex_compat._kernels import step as kernels
from apex_compat._update import gradients
from apex_compat._update.accumulator import Accumulator, Stage
from apex_compat._update.guard import GuardedOptimizer, StepGuard
from apex_compat._update.journal import Journal
from apex_compat._update.parameters import Parameters, flat_params
from apex_compat._update.shortcut import Deferred

#: Enough halvings to take any scale that works for some gradient down to one that works for this.
MAX_CLOSURE_RETRIES = 32


class _Overflowed(Exception):
    """Leaves an optimizer's ``step`` from its closure, before anything has been updated."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Stepper:
    """amp's state for one optimizer, which the wrappers around that optimizer share.

    Attributes:
        checked: whether non-finite gradients skip a step even when no pass has flagged them.
        busy: whether one of its methods is running, so that those it calls must just run.
    """

    def __init__(
        self, use_masters: bool, checked: bool, journal: Journal, peers: Iterable["Stepper"]
    ) -> None:
        self.params = Parameters(use_masters)
        self.gradients = Accumulator(self.params, journal)
        self.checked = checked
        self.busy = False
        self._journal, self._peers = journal, peers

    def step(self, run: Callable[[], Any]) -> Any:
        """Step an optimizer that knows nothing of amp. This reads the overflow flag."""
        self.gradients.finish(self.checked)
        skip = self.will_skip()
        result = None if skip else self.updating(run)
        self._end_step()
        return result

    def guarded_step(self, optimizer: GuardedOptimizer, run: Callable[[], Any]) -> Any:
        """Step one of our optimizers, whose kernels obey the flag and write the half weights."""
        params, shortcut = self.params, self.params.shortcut
        if not optimizer.takes_half_gradients or _torch_private.has_step_hooks(optimizer):
            shortcut.end()
        self.gradients.finish(self.checked)
        flags = self.gradients.skip.stacked()
        if flags is not None and len(flags) > 1:
            flags = flags.amax(0, keepdim=True)
        if shortcut.active:
            result = self._step_on_half_gradients(optimizer, run, flags)
        else:
            params.pull()
            result = optimizer.run_guarded(StepGuard(flags, params.model_weights), run)
            if idle := [master for master in params.masters if master.grad is None]:
                kernels.copy(idle, [params.model_weights[id(master)] for master in idle])
            params.note_written()
        self._end_step()
        if not shortcut.active:
            params.try_shortcut()
        return result

    def _step_on_half_gradients(
        self, optimizer: GuardedOptimizer, run: Callable[[], Any], skip: Tensor | None
    ) -> Any:
        params = self.params
        deferred = params.shortcut.take() or Deferred([], [], 1.0)
        grads = dict(zip(map(id, deferred.masters), deferred.grads, strict=True))
        try:
            result = optimizer.run_guarded(
                StepGuard(skip, params.model_weights, grads, deferred.scale), run
            )
        except BaseException:
            gradients.unscale_into(*deferred)
            params.rebuild()
            raise
        params.try_shortcut()
        return result

    def step_with_closure(self, run: Callable[[Callable[[], Any]], Any], closure: Any) -> Any:
        """An overflow in the first evaluation skips the step. A later one is evaluated again."""
        self.params.refresh()
        at_start = self.gradients.stage is Stage.CLEARED
        if not at_start:  # the optimizer may use these gradients before it calls the closure
            self.gradients.finish(self.checked)
            if self.will_skip():
                self._end_step()
                with torch.enable_grad():
                    loss = closure()
                self._drop_gradients()
                return loss

        def evaluate() -> Any:
            nonlocal at_start
            if not at_start:
                self.params.push()
            first, at_start = at_start, False
            for _ in range(MAX_CLOSURE_RETRIES):
                loss = closure()
                self.gradients.finish(self.checked)
                if not self.will_skip():
                    return loss
                if first:
                    raise _Overflowed(loss)
                self.zero_grad(set_to_none=True)
            return loss  # no scale helps, so this point has no gradient

        try:
            result = self.updating(lambda: run(evaluate))
        except _Overflowed as overflowed:
            result = overflowed.loss
        self._end_step()
        return result

    def own_method(self, run: Callable[[], Any]) -> Any:
        """Run a method that may move the weights by itself, as those of SAM do."""
        params = self.params
        if not params.ready and not gradients.grads_of(flat_params(params.holders[-1])):
            return run()
        self.expose()
        params.take_model_edits()
        if self.gradients.stage is Stage.UNSCALED and self.will_skip():
            gradients.zero(params.masters + params.own)  # it may do anything, so it must run
        try:
            return run()
        finally:
            params.exposed = True
            params.update_model()

    def updating(self, run: Callable[[], Any]) -> Any:
        """Run code that updates the optimizer's parameters."""
        self.params.shortcut.end()
        self.params.pull()
        try:
            with self.occupied():
                return run()
        finally:
            self.params.push()

    @contextlib.contextmanager
    def occupied(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def expose(self) -> None:
        """Bring the masters up to date for a script that is about to read or edit them."""
        self.params.shortcut.end()
        # Between backward and step, the step is about to bring both sides into line.
        if self.busy or self.gradients.stage is Stage.UNSCALED:
            return
        self.params.refresh()
        self.params.take_model_edits()
        self.params.exposed = bool(self.params.masters)
        if self.gradients.stage is Stage.CLEARED:
            self.gradients.take_plain_gradients()

    def will_skip(self) -> bool:
        return self.gradients.skip.read()

    def zero_grad(self, set_to_none: bool | None) -> None:
        """With masters. By default fp32 parameters get zeros and masters get None, as in apex."""
        params = self.params
        if not params.ready or params.regrouped():
            params.rebuild()
        params.shortcut.drop_gradients()
        (gradients.zero if set_to_none is False else gradients.clear)(params.weights)
        (gradients.clear if set_to_none else gradients.zero)(params.own)
        self._drop_gradients()

    def _end_step(self) -> None:
        skip = self.gradients.skip
        loss_ids, flags = skip.loss_ids, skip.stacked() if skip.known is None else skip.known
        self._drop_gradients(self._awaited_by_peers() if self.params.masters else frozenset())
        self._journal.step(loss_ids, flags)

    def _drop_gradients(self, keep: frozenset[int] = frozenset()) -> None:
        masters = [] if self.params.shortcut.active else self.params.masters
        gradients.clear([m for m in masters if id(m) not in keep] if keep else masters)
        self.gradients.reset()

    def _awaited_by_peers(self) -> frozenset[int]:
        waiting = (p for p in self._peers if p is not self and p.gradients.stage is Stage.UNSCALED)
        return frozenset(key for peer in waiting for key in peer.params.model_weights)
