"""Keeping batch norm's running statistics finite through a batch that overflows."""

import weakref
from itertools import chain
from operator import attrgetter, itemgetter

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from apex_compat._forward.discovery import modules_of
from apex_compat._kernels.lists import Inspected
from apex_compat._kernels.statistics import keep_finite
from apex_compat._torch_private import own_buffers, version

_NAMES = ("running_mean", "running_var")
_statistics = itemgetter(*_NAMES)
_layout = attrgetter("shape", "dtype", "device")

#: The guards whose statistics may have changed since their last check.
_unchecked: "weakref.WeakSet[StatisticsGuard]" = weakref.WeakSet()
#: Each statistic's last finite value. The guards of a model and of its submodules share them.
_backups = WeakTensorKeyDictionary()


def has_statistics(module: nn.Module) -> bool:
    return set(_NAMES) <= {*own_buffers(module).keys()}


class StatisticsGuard:
    """The running statistics below a module. A step checks them once."""

    def __init__(self, module: nn.Module) -> None:
        norms = [m for _, m, _ in modules_of(module) if has_statistics(m)]
        self._norms = list(map(weakref.ref, norms))
        self._tables = list(map(own_buffers, norms))
        self._buffers: list[torch.Tensor] = []
        self._backups = Inspected([])
        self._identity: list[int] = []
        self._versions: list[int] = []

    def before_call(self) -> None:
        """Restore statistics that the last call made non-finite, and back up the others."""
        if not self._norms:
            return
        training = any(getattr(norm(), "training", False) for norm in self._norms)
        if self in _unchecked or (self._was_edited() if training else _unchecked):
            self.check()
        if training:
            _unchecked.add(self)

    def check(self) -> None:
        _unchecked.discard(self)
        if self._was_replaced():
            self._buffers = list(filter(_has_memory, self._all()))
            self._backups = Inspected(list(map(_backup_of, self._buffers)))  # only we hold them
            self._identity = self._identify()
        if self._buffers:
            keep_finite(self._buffers, self._backups)
        self._versions = self._read_versions()

    def _was_edited(self) -> bool:
        """Whether the script has set the statistics since the backups, as by loading them."""
        return self._was_replaced() or self._read_versions() != self._versions

    def _was_replaced(self) -> bool:
        return self._identify() != self._identity

    def _identify(self) -> list[int]:
        buffers = self._all()
        # A lazy buffer changes its class when it gets values.
        kinds = map(id, map(type, buffers)) if len(buffers) > len(self._buffers) else ()
        return [*map(id, buffers), *kinds, *map(torch.Tensor.data_ptr, self._buffers)]

    def _read_versions(self) -> list[int]:
        try:
            return list(map(version, self._buffers))
        except RuntimeError:  # they were made in inference mode
            return []

    def _all(self) -> list[torch.Tensor]:
        return list(chain.from_iterable(map(_statistics, self._tables)))


def _has_memory(buffer: torch.Tensor | None) -> bool:
    try:
        return buffer is not None and not nn.parameter.is_lazy(buffer) and bool(buffer.data_ptr())
    except RuntimeError:  # it belongs to vmap
        return False


def _backup_of(buffer: torch.Tensor) -> torch.Tensor:
    backup = _backups.get(buffer)
    if backup is None or _layout(backup) != _layout(buffer):
        with torch.inference_mode(False):
            backup = _backups[buffer] = buffer.detach().clone()
    return backup  # type: ignore[no-any-return]


def check_statistics() -> None:
    """Call when ``scale_loss`` ends and in ``step``, since both follow any recomputation."""
    for guard in list(_unchecked) if _unchecked else ():
        guard.check()
