"""The kernel that keeps running statistics finite."""

from collections.abc import Sequence

import torch
from torch import Tensor


def keep_finite(values: Sequence[Tensor], backups: Sequence[Tensor]) -> None:
    """Back up each finite element, and put the backup in the place of each other one."""
    for v, b in zip(values, backups):
        b.copy_(v.copy_(torch.where(v.isfinite(), v, b)))
