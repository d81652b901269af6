"""The private torch names that only the optimizers use."""

from typing import Any

import torch

__all__ = ["ask_grad_scaler"]


def ask_grad_scaler(
    scaler: Any, optimizer: torch.optim.Optimizer
) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    """The scale that the gradients still carry, and each device's count of non-finite ones.

    GradScaler has no public way to tell this to an optimizer whose ``step`` takes ``grad_scaler``.
    """
    if scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED":
        return None, list(scaler._found_inf_per_device(optimizer).values())
    return scaler._get_scale_async(), list(scaler._check_inf_per_device(optimizer).values())
