"""``optimizer._amp_stash``: apex's private view of an optimizer, for the scripts that read it."""

from typing import Any

import torch
from torch import Tensor

from apex_compat._policy import HALF_DTYPES
from apex_compat._update.accumulator import Stage
from apex_compat._update.parameters import flat_params
from apex_compat._update.stepper import Stepper


class Stash:
    """Each name is worked out from the stepper, so none can go stale."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper

    @property
    def lazy_init_called(self) -> bool:
        return self.stepper.params.ready

    @lazy_init_called.setter
    def lazy_init_called(self, called: bool) -> None:
        if called:
            self.stepper.params.refresh()
        else:
            self.stepper.params.ready = False

    @property
    def already_patched(self) -> bool:
        """Whether the next step will be skipped."""
        return self.stepper.will_skip()

    @already_patched.setter
    def already_patched(self, skip: bool) -> None:
        self.stepper.gradients.skip.clear()
        if skip:
            self.stepper.gradients.skip.add(0, torch.ones(1, dtype=torch.int32))

    @property
    def params_have_scaled_gradients(self) -> bool:
        return self.stepper.gradients.stage is Stage.SCALED

    @params_have_scaled_gradients.setter
    def params_have_scaled_gradients(self, scaled: bool) -> None:
        if not scaled:  # the script has unscaled them itself
            self.stepper.gradients.end_pass(None, scale=1.0)

    @property
    def all_fp16_params(self) -> list[Tensor]:
        if self.stepper.params.use_masters:
            return _joined(self.fp16_groups)
        return [p for p in flat_params(self._optimizer) if p.dtype in HALF_DTYPES]

    @property
    def all_fp32_params(self) -> list[Tensor]:
        return [p for p in flat_params(self._optimizer) if p.dtype == torch.float32]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return _joined(self.fp32_from_fp16_groups)

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return _joined(self.fp32_from_fp32_groups)

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        groups = self.fp32_from_fp16_groups
        return [[self.stepper.params.model_weights[id(m)] for m in group] for group in groups]

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return self._groups(masters=True)

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        return self._groups(masters=False)

    @property
    def _optimizer(self) -> Any:
        return self.stepper.params.holders[-1]

    def _groups(self, masters: bool) -> list[list[Tensor]]:
        params = self.stepper.params
        params.refresh()
        return [
            [
                p
                for p in g["params"]
                if p.requires_grad and (id(p) in params.model_weights) == masters
            ]
            for g in self._optimizer.param_groups
        ]


def _joined(groups: list[list[Tensor]]) -> list[Tensor]:
    return [param for group in groups for param in group]
