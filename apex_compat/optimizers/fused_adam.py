"""Adam."""

from typing import Any

import torch

from .._kernels import updates
from .._update.guard import GuardedOptimizer, StepGuard
from .._update.readback import Readback


class FusedAdam(GuardedOptimizer):
    obeys_guard = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.adam_w_mode = int(adam_w_mode)

    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else closure()
        guard = self.amp_guard or StepGuard(None, {})
        if guard.skip is not None and Readback(guard.skip).values()[0]:
            return loss
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            params = [p for p in group["params"] if p.grad is not None]
            for p in params:
                for key in ("exp_avg", "exp_avg_sq"):
                    if key not in self.state[p]:
                        self.state[p][key] = torch.zeros_like(p, dtype=torch.float32)
            updates.ADAM.apply(
                [p.grad for p in params],
                params,
                [self.state[p]["exp_avg"] for p in params],
                [self.state[p]["exp_avg_sq"] for p in params],
                [guard.model_weights.get(id(p)) for p in params],
                None,
                **updates.moments(
                    group["betas"], updates.Step(group["step"]), group["bias_correction"]
                ),
                **updates.weight_decay(group["weight_decay"], bool(self.adam_w_mode)),
                grad_factor=1.0,
                lr=group["lr"],
                eps=group["eps"],
                eps_inside=0.0,
                correct_lr=False,
            )
        return loss
