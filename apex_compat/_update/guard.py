"""What amp and a fused optimizer tell each other, so that a step needs no host read."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class StepGuard:
    """What amp knows about the coming step.

    Attributes:
        skip: int32 of shape [1], nonzero if the step must change nothing. None if nothing checks
            the gradients. The optimizer must not write to it.
        model_weights: the half weight behind each master, by ``id`` of the master. The optimizer
            writes the rounded result there for every master that it updates.
    """

    skip: torch.Tensor | None
    model_weights: Mapping[int, torch.Tensor]


class GuardedOptimizer(torch.optim.Optimizer):
    """An optimizer whose kernels obey the device's overflow flag and write the half weights.

    amp sets ``amp_guard`` around a call of ``step``, but only where the ``step`` in use is defined
    by a class that itself says ``obeys_guard = True``. A user's subclass with its own ``step`` may
    do anything with a bad gradient, so amp reads the flag and skips for it.
    """

    amp_guard: StepGuard | None = None
    obeys_guard = False
