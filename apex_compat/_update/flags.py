"""The overflow flags that decide whether an optimizer's next step is skipped."""

import torch
from torch import Tensor


class SkipFlags:
    """One device flag for each loss that has contributed to the gradients."""

    def __init__(self) -> None:
        self._by_loss: dict[int, Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._by_loss)

    @property
    def loss_ids(self) -> list[int]:
        return list(self._by_loss)

    def add(self, loss_id: int, flag: Tensor) -> None:
        self._by_loss[loss_id] = either(flag, self._by_loss.get(loss_id))

    def clear(self) -> None:
        self._by_loss.clear()

    def stacked(self) -> Tensor | None:
        """The flags in the order of `loss_ids`, or None if nothing was checked."""
        flags = list(self._by_loss.values())
        if len(flags) < 2:
            return flags[0] if flags else None
        return torch.cat([flag.to(flags[0].device) for flag in flags])


def either(flag: Tensor, other: Tensor | None) -> Tensor:
    return flag if other is None or other is flag else flag | other.to(flag.device)
