"""Layer-wise adaptive rate control."""

from typing import Any

import torch

__all__ = ["LARC"]


class LARC:
    """Wraps an optimizer so that each tensor's step is proportional to the tensor's norm.

    Before the inner step, a gradient ``g`` of a parameter ``p`` becomes ``rate * (g + decay * p)``,
    where ``rate = trust_coefficient * |p| / (|g| + decay * |p| + eps)``. With ``clip``, the rate
    is ``min(rate / lr, 1)``, so that it can only lower the group's learning rate. A tensor whose
    norm or gradient norm is zero keeps its gradient and gets no decay.

    Learning rate schedulers take the inner optimizer, ``.optim``.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        self.optim = optimizer
        self.trust_coefficient = trust_coefficient
        self.clip = clip
        self.eps = eps

    def __repr__(self) -> str:
        return repr(self.optim)

    @property
    def state(self) -> dict[torch.Tensor, Any]:
        return self.optim.state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self) -> None:
        """Rescale the gradients in place, then run the inner step without its weight decay."""
        groups = self.optim.param_groups
        for group in groups:
            self._rescale(group)
        decays = [(group, group["weight_decay"]) for group in groups if "weight_decay" in group]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay

    @torch.no_grad()
    def _rescale(self, group: dict[str, Any]) -> None:
        decay = group.get("weight_decay", 0)
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            param_norm, grad_norm = _norm(param), _norm(grad)
            rate = self.trust_coefficient * param_norm / (grad_norm + param_norm * decay + self.eps)
            if self.clip:
                rate = (rate / group["lr"]).clamp(max=1)
            # Chosen on the device: a Python `if` would wait for the GPU once per tensor.
            adapts = (param_norm != 0) & (grad_norm != 0)
            if decay:
                grad.addcmul_(param, adapts, value=decay)
            grad.mul_(torch.where(adapts, rate, 1))


def _norm(tensor: torch.Tensor) -> torch.Tensor:
    """The L2 norm in at least fp32, since that of a large fp16 tensor overflows."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
