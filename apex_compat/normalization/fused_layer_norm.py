"""LayerNorm and RMSNorm modules, beside every function that apex kept in this module.

On a GPU the modules follow the dtype rules of the functions. Elsewhere, and in TorchScript, apex
ran ``F.layer_norm`` and `manual_rms_norm`, and so the dtypes are theirs.
"""

import warnings
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex_compat.normalization._autograd import (
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
)
from apex_compat.normalization._functional import (
    fused_layer_norm,
    fused_layer_norm_affine,
    fused_rms_norm,
    fused_rms_norm_affine,
    manual_rms_norm,
    mixed_dtype_fused_layer_norm_affine,
    mixed_dtype_fused_rms_norm_affine,
    normalize,
    normalize_to,
)
from apex_compat.normalization._rows import Norm, Shape, as_size, common_dtype

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]


class _NormModule(nn.Module):
    """What the four modules share.

    As in apex it is not an ``nn.LayerNorm``, because scripts choose initialisation and weight
    decay by ``isinstance``.
    """

    if TYPE_CHECKING:  # TorchScript would take these at their word, and refuse None.
        weight: Tensor
        bias: Tensor

    # apex pickled the layers without this until 2023.
    memory_efficient = False
    _parameter_names: tuple[str, ...] = ("weight",)
    _output_follows_weight = False

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        self.normalized_shape = as_size(normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name in self._parameter_names:
            param = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, param)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        shape = self.normalized_shape
        return f"{shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_NormModule):
    """LayerNorm over the trailing ``normalized_shape``, with statistics in at least fp32.

    With ``memory_efficient``, backward recovers the input from the output, which the next layer
    usually saves anyway. The output must then not be edited in place.
    """

    _parameter_names = ("weight", "bias")

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.elementwise_affine:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, shape = self.weight, self.bias, self.normalized_shape
        if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips only this exact test
            if input.is_cuda or self.memory_efficient or not _torch_accepts(input, weight):
                dtype = weight.dtype if self._output_follows_weight else input.dtype
                norm = Norm(shape, self.eps, centered=True)
                apply = normalize if input.is_cuda else normalize_to
                return apply(norm, input, weight, bias, dtype, self.memory_efficient)
        return F.layer_norm(input, shape, weight, bias, self.eps)


def _torch_accepts(input: Tensor, weight: Tensor | None) -> bool:
    """Whether ``F.layer_norm`` takes these dtypes on a CPU."""
    if weight is None or weight.dtype == input.dtype:
        return True
    return weight.dtype == torch.float32 and input.element_size() == 2


class FusedRMSNorm(_NormModule):
    """RMSNorm over the trailing ``normalized_shape``. The arguments are `FusedLayerNorm`'s."""

    def forward(self, input: Tensor) -> Tensor:
        weight, shape = self.weight, self.normalized_shape
        if not torch.jit.is_scripting():
            norm = Norm(shape, self.eps, centered=False)
            if input.is_cuda:
                dtype = weight.dtype if self._output_follows_weight else input.dtype
                return normalize(norm, input, weight, None, dtype, self.memory_efficient)
            if self.memory_efficient:
                return normalize_to(norm, input, weight, None, _manual_dtype(input, weight), True)
            if not torch.jit.is_tracing():
                norm.check(input, weight)
        return manual_rms_norm(input, list(shape), weight, self.eps)


def _manual_dtype(input: Tensor, weight: Tensor | None) -> torch.dtype:
    """The dtype that `manual_rms_norm` returns."""
    if weight is not None and weight.element_size() == 2:
        return weight.dtype
    return torch.promote_types(common_dtype(input, weight), torch.float32)


class _Mixed(_NormModule):
    _output_follows_weight = True

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__
        if not kwargs.get("elementwise_affine", True):
            raise RuntimeError(
                f"{name} takes its output dtype from its weight, so elementwise_affine=False is "
                "not supported. Use FusedLayerNorm or FusedRMSNorm."
            )
        if kwargs:
            warnings.warn(f"{name} ignores {', '.join(kwargs)}, as in apex.", stacklevel=2)
        super().__init__(normalized_shape, eps, True, memory_efficient)


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    """`FusedLayerNorm` whose output has the dtype of its weight."""


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    """`FusedRMSNorm` whose output has the dtype of its weight."""
