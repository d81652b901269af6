"""Memory for master gradients."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from apex_compat import _torch_support
from apex_compat._torch_private import storage_users

_alias = attrgetter("data")


def allocate(masters: Sequence[Tensor]) -> list[Tensor]:
    """An uninitialised gradient for each master."""
    return list(map(torch.empty_like, masters))


class GradientBuffers:
    """`allocate`, with the memory of the last step where that pays.

    A GPU's allocator caches memory, and can lend it to activations between steps. The CPU's gives
    it back to the system, and faulting it in again costs more than the unscaling itself. So there
    we keep it, and use it again unless a script still holds one of the gradients that it was.
    """

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._owners: list[int] = []
        self._buffers: list[Tensor] = []
        self._unshared: list[int] = []

    def allocate(self, masters: Sequence[Tensor]) -> list[Tensor]:
        if not masters or not masters[0].is_cpu or not _torch_support.use_counts.available():
            return allocate(masters)
        owners = list(map(id, masters))
        if owners != self._owners or self._users() != self._unshared:
            self._buffers.clear()
            self._owners, self._buffers = owners, allocate(masters)
            self._unshared = self._users()
        return list(map(_alias, self._buffers))

    def _users(self) -> list[int]:
        return list(map(storage_users, self._buffers))
