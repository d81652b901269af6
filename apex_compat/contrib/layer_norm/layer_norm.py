"""FastLayerNorm, for any hidden size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex_compat.normalization._autograd import NormFunction
from apex_compat.normalization._functional import mixed_dtype_fused_layer_norm_affine
from apex_compat.normalization._rows import Norm

__all__ = ["FastLayerNorm", "FastLayerNormFN"]


class FastLayerNormFN(NormFunction):
    """LayerNorm over the last dimension, in the dtype of ``gamma``."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        epsilon: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        norm = Norm(gamma.shape, epsilon, centered=True)
        return NormFunction.forward(ctx, x, gamma, beta, norm, gamma.dtype, memory_efficient)


class FastLayerNorm(nn.Module):
    """LayerNorm over the last dimension, in the dtype of its weight or that of autocast."""

    # apex pickled the layer without this until 2023.
    memory_efficient = False

    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = nn.Parameter(torch.empty(hidden_size))
        self.bias = nn.Parameter(torch.empty(hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.jit.is_scripting():
            return mixed_dtype_fused_layer_norm_affine(
                x, weight, bias, weight.shape, self.epsilon, self.memory_efficient
            )
        return F.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, self.epsilon)
