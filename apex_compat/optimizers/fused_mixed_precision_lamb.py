"""LAMB that checks, unscales and counts on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._base import Closure, either, refuse_amsgrad
from ._batch import Batch
from ._capturable import CapturableOptimizer
from ._lamb import Lamb

__all__ = ["FusedMixedPrecisionLamb"]


class FusedMixedPrecisionLamb(CapturableOptimizer, Lamb):
    """`FusedLAMB` that never reads the device, and skips any step with a non-finite gradient.

    Args:
        step: the count to start from.
        reduced_precision_dtype: parameters of this dtype are updated through fp32 copies.
    """

    obeys_guard = True
    _count = "device"

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        refuse_amsgrad("FusedMixedPrecisionLamb", amsgrad)
        self.adam_w_mode = int(adam_w_mode)
        self.use_nvlamb = use_nvlamb
        self.reduced_precision_dtype = reduced_precision_dtype
        super().__init__(
            params,
            {
                "lr": lr,
                "step": step,
                "bias_correction": bias_correction,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "grad_averaging": grad_averaging,
                "max_grad_norm": max_grad_norm,
            },
        )

    @property
    def reduced_precision_dtype(self) -> torch.dtype | None:
        """The dtype of the parameters that have an fp32 copy."""
        return next(iter(self._copied_dtypes), None)

    @reduced_precision_dtype.setter
    def reduced_precision_dtype(self, dtype: torch.dtype | None) -> None:
        if dtype not in (None, torch.float16, torch.bfloat16):
            raise ValueError(
                f"reduced_precision_dtype is {dtype}. It must be torch.float16, torch.bfloat16 or "
                "None."
            )
        self._copied_dtypes = (dtype,) if dtype else ()

    @property
    def param_groups_full_precision(self) -> list[dict[str, list[Tensor | None]]]:
        """The fp32 copy of each parameter, or None if it needs none."""
        return [{"params": list(map(self._copy_of, g["params"]))} for g in self.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, with a learning rate and a step count of its own."""
        super().add_param_group(param_group)
        self._place_count(self.param_groups[-1])

    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:  # type: ignore[override]
        """Update the parameters, and return what the closure returns."""
        return self._step(closure, grad_scaler)

    def _new_state(self, param: Tensor) -> Tensor:
        copied = param.dtype in self._copied_dtypes
        return torch.zeros_like(param, dtype=torch.float32 if copied else param.dtype)

    def _prepare(self, batches: list[Batch]) -> None:
        skip = either(batches[0].skip, ~self._clip(batches).isfinite())
        for batch in batches:
            batch.skip = skip
