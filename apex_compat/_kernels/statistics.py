"""The kernel that keeps running statistics finite."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .lists import ListKernel, Rule
from .runtime import Family, struct

__all__ = ["keep_finite"]

FAMILY = Family("statistics")


def keep_finite(values: Sequence[Tensor], backups: Sequence[Tensor]) -> None:
    """Back up each finite element, and put the backup in the place of each other one.

    No version counter moves, since a graph that is still to be run backward has saved the values.
    """
    KEEP_FINITE.apply(values, backups)


def _keep_finite(r: Any, value: Tensor, backup: Tensor) -> dict[str, Tensor]:
    kept = torch.where(value.isfinite(), value, backup)
    return {"value": kept, "backup": kept}


KEEP_FINITE = ListKernel(
    FAMILY, "keep_finite", Rule(struct("KeepFinite"), "=value! =backup!", _keep_finite)
)
