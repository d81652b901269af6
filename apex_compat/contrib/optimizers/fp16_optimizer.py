"""The fused FP16_Optimizer as apex kept it from late 2019."""

from typing import Any

import torch

from ...optimizers._scaled_wrapper import ScaledWrapper

__all__ = ["FP16_Optimizer"]


class FP16_Optimizer(ScaledWrapper):
    """Loss scaling, and an fp32 master for each parameter.

    Call ``backward(loss)`` on it in place of ``loss.backward()``. A parameter without a gradient
    is left alone.
    """

    _masters_key = "fp32_groups"

    def _make_masters(self) -> None:
        self.fp32_groups = [
            [param.detach().to(torch.float32, copy=True) for param in params]
            for params in self.fp16_groups
        ]
        for group, masters in zip(self.param_groups, self.fp32_groups, strict=True):
            group["params"] = masters
        device = next((param.device for params in self.fp16_groups for param in params), None)
        #: 1 if the last step overflowed.
        self.overflow_buf = torch.zeros(1, dtype=torch.int32, device=device)

    def _gradients(self) -> list[list[Any]]:
        return [[param.grad for param in params] for params in self.fp16_groups]

    def _update(self, **arguments: Any) -> None:
        self.optimizer.step(output_params=self.fp16_groups, **arguments)

    def _update_scale(self, overflow: bool) -> None:
        self.overflow_buf.fill_(overflow)
        super()._update_scale(overflow)
