"""What amp and a fused optimizer tell each other, so that a step needs no host read."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import torch

TAKE_FOUND_INF = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)


@dataclass(frozen=True)
class StepGuard:
    """What amp knows about the coming step.

    Attributes:
        skip: int32 of shape [1], 1 if the step must change nothing. None if nothing checks
            the gradients. The optimizer must not write to it.
        model_weights: the half weight behind each master, by ``id`` of the master. The optimizer
            writes the rounded result there for every master that it updates.
        half_gradients: by ``id`` of the master, gradients to use in place of ``.grad``, still
            multiplied by ``scale``.
    """

    skip: torch.Tensor | None
    model_weights: Mapping[int, torch.Tensor]
    half_gradients: Mapping[int, torch.Tensor] | None = None
    scale: float | torch.Tensor = 1.0


class GuardedOptimizer(torch.optim.Optimizer):
    """An optimizer whose kernels obey the device's overflow flag and write the half weights.

    amp sets ``amp_guard`` around a call of ``step``, but only where the ``step`` in use is defined
    by a class that itself says ``obeys_guard = True``. A user's subclass with its own ``step`` may
    do anything with a bad gradient, so amp reads the flag and skips for it.
    """

    amp_guard: StepGuard | None = None
    obeys_guard = False
    materialize_master_grads = True

    @property
    def takes_half_gradients(self) -> bool:
        """Whether the guard may carry ``half_gradients``."""
        return not self.materialize_master_grads

    def run_guarded(self, guard: StepGuard, step: Callable[[], Any]) -> Any:
        self.amp_guard = guard
        try:
            return step()
        finally:
            self.amp_guard = None


def obeys_guard(cls: type) -> bool:
    """Whether the class that defines this optimizer's ``step`` sets ``obeys_guard = True``."""
    if not issubclass(cls, GuardedOptimizer):
        return False
    # torch copies `step` into each subclass that it instantiates, so look for the first definition.
    step = inspect.unwrap(cls.step)
    definers = [c for c in cls.__mro__ if "step" in vars(c) and inspect.unwrap(c.step) is step]  # type: ignore[attr-defined]
    return bool(vars(definers[-1]).get("obeys_guard"))


def takes_found_inf(optimizer: Any) -> bool:
    """Whether one of `TAKE_FOUND_INF` has ``fused=True``, and so skips if ``found_inf`` is 1.

    Not in a step that would create state: a skipped SGD would leave its momentum uninitialised.
    """
    if not all(g.get("fused") for g in optimizer.param_groups) or hasattr(optimizer, "found_inf"):
        return False
    known = set(map(id, compress(optimizer.state, optimizer.state.values())))
    stateful = (group["params"] for group in optimizer.param_groups if group.get("momentum") != 0)
    return all(id(param) in known or param.grad is None for param in chain.from_iterable(stateful))


def reads_half_gradients(optimizers: Sequence[Any]) -> bool:
    """Whether an optimizer has asked to do without master gradients, and no wrapper needs them."""
    first, *wrappers = optimizers
    return isinstance(first, GuardedOptimizer) and first.takes_half_gradients and not wrappers
