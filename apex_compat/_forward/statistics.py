"""Keeping batch norm's running statistics finite through a batch that overflows."""

import torch
from torch import nn

from apex_compat._forward.discovery import modules_of
from apex_compat._forward.records import process
from apex_compat._kernels.statistics import keep_finite

_NAMES = ("running_mean", "running_var")


class StatisticsGuard:
    """The last finite value of each running statistic below a module."""

    def __init__(self, module: nn.Module) -> None:
        self._norms = [
            norm
            for _, norm, _ in modules_of(module)
            if all(isinstance(getattr(norm, name, None), torch.Tensor) for name in _NAMES)
        ]
        self._backups: list[torch.Tensor] = []
        self._layout: list[tuple[object, ...]] = []

    def before_call(self) -> None:
        """Undo what the last call spoiled, and note the values that this one starts from."""
        if not self._norms:
            return
        training = any(norm.training for norm in self._norms)
        if training or self in process.unchecked_statistics:
            self.check()
        if training:
            process.unchecked_statistics.add(self)

    def check(self) -> None:
        process.unchecked_statistics.discard(self)
        buffers = (getattr(norm, name) for norm in self._norms for name in _NAMES)
        # Through .data: a graph that is still to be run backward has saved these buffers.
        current = [b.data for b in buffers if b is not None and not nn.parameter.is_lazy(b)]
        layout: list[tuple[object, ...]] = [(t.shape, t.dtype, t.device) for t in current]
        if layout == self._layout:
            keep_finite(current, self._backups)
        else:
            with torch.inference_mode(False):
                self._backups, self._layout = [t.clone() for t in current], layout


def check_statistics() -> None:
    """Called when a backward pass, and so any recomputation, has ended."""
    for guard in list(process.unchecked_statistics) if process.unchecked_statistics else ():
        guard.check()
