"""``optimizer._amp_stash``: apex's private view of an optimizer, for the scripts that read it."""

from itertools import chain

import torch
from torch import Tensor

from apex_compat._policy import HALF_DTYPES
from apex_compat._update.masters import weight_behind
from apex_compat._update.states import Scaled
from apex_compat._update.stepper import Stepper
from apex_compat.amp._methods import Methods


class Stash:
    """apex's attributes, each computed from the `Stepper` when it is read, so none can go stale."""

    def __init__(self, stepper: Stepper, methods: Methods) -> None:
        self.stepper, self.methods = stepper, methods

    @property
    def lazy_init_called(self) -> bool:
        return self.stepper.params.made

    @lazy_init_called.setter
    def lazy_init_called(self, called: bool) -> None:
        """Scripts set it to False so that amp finds new parameters. We always do, so ignore it."""
        if called:
            self.stepper.params.refresh()

    @property
    def already_patched(self) -> bool:
        """Whether the next step will be skipped."""
        return self.stepper.will_skip()

    @already_patched.setter
    def already_patched(self, skip: bool) -> None:
        self.stepper.set_skip(skip)

    @property
    def params_have_scaled_gradients(self) -> bool:
        return isinstance(self.stepper.state, Scaled)

    @params_have_scaled_gradients.setter
    def params_have_scaled_gradients(self, scaled: bool) -> None:
        if not scaled:  # the script has unscaled them itself
            self.stepper.unscale_as(1.0, None)

    @property
    def all_fp16_params(self) -> list[Tensor]:
        if self.stepper.params.use_masters:
            return list(chain(*self.fp16_groups))
        return [p for p in self.stepper.params.held() if p.dtype in HALF_DTYPES]

    @property
    def all_fp32_params(self) -> list[Tensor]:
        return [p for p in self.stepper.params.held() if p.dtype == torch.float32]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return list(chain(*self.fp32_from_fp16_groups))

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return list(chain(*self.fp32_from_fp32_groups))

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return [list(map(weight_behind, group)) for group in self._groups(masters=True)]

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        self.stepper.materialize()
        return self._groups(masters=True)

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        return self._groups(masters=False)

    def _groups(self, masters: bool) -> list[list[Tensor]]:
        params = self.stepper.params
        params.refresh()
        trained = (
            [p for p in g["params"] if p.requires_grad] for g in params.optimizers[-1].param_groups
        )
        return [
            [p for p in group if (id(p) in params.model_weights) == masters] for group in trained
        ]
