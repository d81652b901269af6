"""Layer-wise adaptive rate control."""

from collections import defaultdict
from typing import Any

import torch

from apex_compat import _torch_support
from apex_compat._kernels.vectors import TRUST_RATIO
from apex_compat._torch_private import foreach_norm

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
        _torch_support.list_norms.require()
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
        alike: dict[object, list[Any]] = defaultdict(list)
        for param in group["params"]:
            if param.grad is not None:
                alike[param.device, param.dtype].append(param)
        for params in alike.values():
            grads = [param.grad for param in params]
            if decay and any(grad.is_sparse for grad in grads):
                raise RuntimeError(
                    "LARC cannot add weight decay to a sparse gradient. Put that parameter in a "
                    "group with weight_decay=0."
                )
            TRUST_RATIO.apply(
                grads,
                params if decay else None,
                norms=_norms(params, grads),
                lr=group["lr"] if self.clip else 1.0,
                trust=self.trust_coefficient,
                decay=decay,
                eps=self.eps,
                clip=bool(self.clip),
            )


def _norms(params: list[torch.Tensor], grads: list[torch.Tensor]) -> torch.Tensor:
    """Each parameter's L2 norm and its gradient's. In fp16, that of a large tensor overflows."""
    values = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
    tensors = [tensor for pair in zip(params, values, strict=True) for tensor in pair]
    dtype = torch.promote_types(params[0].dtype, torch.float32)
    return torch.stack(foreach_norm(tensors, 2, dtype=dtype)).view(-1, 2)
