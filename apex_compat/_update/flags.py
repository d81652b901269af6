"""The overflow flags that decide whether an optimizer's next step is skipped."""

import torch
from torch import Tensor

from apex_compat._update.readback import Readback


class SkipFlags:
    """One device flag for each loss that has contributed to the gradients."""

    def __init__(self) -> None:
        self._by_loss: dict[int, Tensor] = {}
        #: The flags' values, once `read` has waited for them.
        self.known: list[int] | None = None

    @property
    def loss_ids(self) -> list[int]:
        return list(self._by_loss)

    def add(self, loss_id: int, flag: Tensor) -> None:
        self._by_loss[loss_id] = either(flag, self._by_loss.get(loss_id))
        self.known = None

    def clear(self) -> None:
        self._by_loss.clear()
        self.known = None

    def read(self) -> bool:
        """Whether any is set. This waits for the device."""
        flags = self.stacked()
        self.known = [] if flags is None else Readback(flags).values()
        return any(self.known)

    def stacked(self) -> Tensor | None:
        """The flags in the order of `loss_ids`, or None if nothing was checked."""
        flags = list(self._by_loss.values())
        if len(flags) < 2:
            return flags[0] if flags else None
        return torch.cat([flag.to(flags[0].device) for flag in flags])


def either(flag: Tensor, other: Tensor | None) -> Tensor:
    return flag if other is None or other is flag else flag | other.to(flag.device)
