"""Weight normalization."""

import torch
from torch import Tensor, nn

from apex_compat.reparameterization.reparameterization import Reparameterization

__all__ = ["WeightNorm"]


class WeightNorm(Reparameterization):
    """``w = g * v / |v|``, with the norm over every dimension but ``dim``, or over all if None.

    The keys and shapes are those of ``torch.nn.utils.weight_norm``.
    """

    def compute_weight(self, module: nn.Module | None = None, name: str | None = None) -> Tensor:
        owner, leaf = self.get_module_and_name(
            self.module if module is None else module, self.name if name is None else name
        )
        g, v = getattr(owner, f"{leaf}_g"), getattr(owner, f"{leaf}_v")
        return (v * (g / _norm(v, self.dim))).to(v.dtype)

    def reparameterize(
        self, name: str, weight: Tensor, dim: int | None
    ) -> tuple[list[str], list[nn.Parameter]]:
        v = weight.detach()
        values = _norm(v, dim).to(v.dtype), v
        params = [nn.Parameter(value, requires_grad=weight.requires_grad) for value in values]
        return [f"{name}_g", f"{name}_v"], params


def _norm(weight: Tensor, dim: int | None) -> Tensor:
    dtype = torch.promote_types(weight.dtype, torch.float32)
    if dim is None:
        return torch.linalg.vector_norm(weight, dtype=dtype)
    others = [other for other in range(weight.dim()) if other != dim % weight.dim()]
    return torch.linalg.vector_norm(weight, dim=others, keepdim=True, dtype=dtype)
