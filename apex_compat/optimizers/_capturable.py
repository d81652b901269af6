"""Optimizers that can keep the learning rate and step count on the device, and fp32 copies."""

from typing import Any

import torch
from torch import Tensor

from .._kernels import step
from ._base import FusedOptimizer
from ._batch import Batch

#: The extra key of a state dict that holds the copies. torch and apex ignore it.
_KEY = "fp32_copies"


class CapturableOptimizer(FusedOptimizer):
    """With ``_count`` at "device", a step reads nothing from the host and fits in a CUDA graph."""

    #: Parameters of these dtypes are updated through an fp32 copy.
    _copied_dtypes: tuple[torch.dtype, ...] = ()

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._copies: dict[Tensor, Tensor] = {}
        self._fingerprints: Tensor | None = None
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_copies": self._copies,
            "_copied_dtypes": self._copied_dtypes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._fingerprints = None

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells GradScaler to leave unscaling and skipping to ``step``."""
        return self._count == "device"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which is updated from the next step on."""
        super().add_param_group(param_group)
        self._place_lr(self.param_groups[-1])

    def state_dict(self) -> dict[str, Any]:
        """The state in apex's layout, and any fp32 copies under the key ``fp32_copies``."""
        saved = super().state_dict()
        if self._copies:
            saved[_KEY] = [self._copies.get(param) for param in self._parameters()]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this class, apex or the matching torch optimizer saved."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            self._place_lr(group)
        self._copies.clear()
        for param, saved in zip(self._parameters(), state_dict.get(_KEY, ()), strict=False):
            if saved is not None and (copy := self._copy_of(param)) is not None:
                copy.copy_(saved)

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _place_lr(self, group: dict[str, Any]) -> None:
        if self._count == "device" and group["params"]:
            device = group["params"][0].device
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device).clone()

    def _copy_of(self, param: Tensor) -> Tensor | None:
        if param.dtype not in self._copied_dtypes:
            return None
        if param not in self._copies:
            self._copies[param] = param.detach().float()
            self._fingerprints = None
        return self._copies[param]

    def _update_all(self, batches: list[Batch]) -> None:
        for batch in batches if self._copied_dtypes else ():
            self._redirect(batch)
        if not self._copies:
            super()._update_all(batches)
            return
        # Weights may have been loaded or edited since they were last written from their copies.
        weights, copies = list(self._copies), list(self._copies.values())
        now = step.fingerprint(weights)
        if self._fingerprints is None:
            self._fingerprints = ~now
        step.adopt_edits(weights, copies, self._fingerprints, now)
        super()._update_all(batches)
        self._fingerprints.copy_(step.fingerprint(weights))

    def _redirect(self, batch: Batch) -> None:
        """Make a batch update the copies, and write the parameters from them."""
        batch.params, batch.copies = list(batch.owners), batch.copies or [None] * len(batch.owners)
        for row, owner in enumerate(batch.owners):
            if (copy := self._copy_of(owner)) is not None:
                batch.params[row], batch.copies[row] = copy, owner
