"""An opt level, as data."""

from dataclasses import dataclass
from typing import Literal

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
#: The 16-bit types, and the complex types made of them. Older torch has no complex bf16.
NARROW_DTYPES = (*HALF_DTYPES, torch.complex32, getattr(torch, "bcomplex32", torch.complex32))


@dataclass(frozen=True)
class Policy:
    """What a level and its overrides ask for. The core reads these fields, never a level's name.

    Attributes:
        model_dtype: what weights and the model's inputs are cast to, if anything.
        autocast_dtype: what autocast computes in, or None where it stays off.
        output_dtype: what the model's outputs are cast to, if anything.
        keep_batchnorm_fp32: whether affine batch norms are left out of ``model_dtype``.
        master_weights: whether optimizers update fp32 copies of half weights.
        loss_scale: a fixed scale, or "dynamic".
    """

    model_dtype: torch.dtype | None = None
    autocast_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    keep_batchnorm_fp32: bool = False
    master_weights: bool = False
    loss_scale: float | Literal["dynamic"] = 1.0

    @property
    def half_dtype(self) -> torch.dtype | None:
        """The 16-bit type in use, or None for plain fp32 training."""
        return self.model_dtype if self.model_dtype in HALF_DTYPES else self.autocast_dtype
