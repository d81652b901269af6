"""Memory for master gradients."""

import torch
from torch import Tensor

from apex_compat import _torch_private


class GradientBuffers:
    """Hands out an uninitialised gradient for a master.

    A GPU's allocator caches memory, and can lend it to activations between steps. The CPU's gives
    it back to the system, and faulting it in again costs more than the unscaling itself. So there
    we keep it, and use it again unless a script still holds the gradient that it was.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Tensor, int, int]] = {}

    def take(self, master: Tensor) -> Tensor:
        count_users = _torch_private.storage_use_count
        kept = self._kept.get(id(master))
        if kept is not None and count_users(kept[1]) == kept[2]:
            return kept[0].detach()
        buffer = torch.empty_like(master)
        if not buffer.is_cpu or count_users is None:
            return buffer
        storage = _torch_private.storage_handle(buffer)
        self._kept[id(master)] = (buffer, storage, count_users(storage))
        return buffer.detach()
