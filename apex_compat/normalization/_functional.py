"""LayerNorm and RMSNorm as functions: apex's dtype rules around torch's fused kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex_compat.normalization._autograd import NormFunction
from apex_compat.normalization._rows import Norm, Shape, as_size, cast, common_dtype

__all__ = [
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
    "normalize",
    "normalize_to",
]

# Earlier releases may square a 16-bit input in its own dtype, which overflows in fp16.
_RMS_NORM_WIDENS = torch.__version__ >= "2.8"


def normalize(
    norm: Norm,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    memory_efficient: bool,
) -> Tensor:
    """`normalize_to`, except that autocast's dtype, where it is on, replaces ``dtype``."""
    device = input.device.type
    # torch 2.4 cannot compile the general question.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    autocast = available and torch.is_autocast_enabled(device)
    if not autocast or input.dtype == torch.float64:
        return normalize_to(norm, input, weight, bias, dtype, memory_efficient)
    # apex also rounded an fp32 input first, which turned a large residual stream into inf.
    weight, bias = cast(weight, input.dtype), cast(bias, input.dtype)
    dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        return normalize_to(norm, input, weight, bias, dtype, memory_efficient)


def normalize_to(
    norm: Norm,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    memory_efficient: bool,
) -> Tensor:
    """Apply ``norm`` to operands of any floating dtypes, and give the result in ``dtype``."""
    if not torch.jit.is_tracing():
        if memory_efficient:
            return NormFunction.apply(input, weight, bias, norm, dtype, True)
        norm.check(input, weight)
    common = torch.promote_types(common_dtype(input, weight), dtype)
    if not norm.centered and not _RMS_NORM_WIDENS:
        common = torch.promote_types(common, torch.float32)
    input, weight, bias = input.to(common), cast(weight, common), cast(bias, common)
    if norm.centered:
        return F.layer_norm(input, norm.shape, weight, bias, norm.eps).to(dtype)
    return F.rms_norm(input, list(norm.shape), weight, norm.eps).to(dtype)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Any,
    bias: Any,
    normalized_shape: Any,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm in the input's dtype.

    The order used until 2021, ``(input, normalized_shape, weight, bias, eps)``, works too.
    """
    if isinstance(normalized_shape, Tensor):
        normalized_shape, weight, bias = weight, bias, normalized_shape
    norm = Norm(as_size(normalized_shape), eps, centered=True)
    return normalize(norm, input, weight, bias, input.dtype, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm in the weight's dtype."""
    norm = Norm(as_size(normalized_shape), eps, centered=True)
    return normalize(norm, input, weight, bias, weight.dtype, memory_efficient)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """LayerNorm without parameters."""
    norm = Norm(as_size(normalized_shape), eps, centered=True)
    return normalize(norm, input, None, None, input.dtype, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """RMSNorm in the input's dtype."""
    norm = Norm(as_size(normalized_shape), eps, centered=False)
    return normalize(norm, input, weight, None, input.dtype, memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """RMSNorm in the weight's dtype."""
    norm = Norm(as_size(normalized_shape), eps, centered=False)
    return normalize(norm, input, weight, None, weight.dtype, memory_efficient)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """RMSNorm without parameters."""
    norm = Norm(as_size(normalized_shape), eps, centered=False)
    return normalize(norm, input, None, None, input.dtype, memory_efficient)


def manual_rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float
) -> Tensor:
    """RMSNorm from plain operators, in the weight's dtype if that is 16-bit, else at least fp32."""
    dims = [-1 - index for index in range(len(normalized_shape))]
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    normalized = input * torch.rsqrt(wide.pow(2).mean(dims, keepdim=True) + eps)
    if weight is None:
        return normalized
    if weight.dtype in (torch.float16, torch.bfloat16):
        normalized = normalized.to(weight.dtype)
    return weight * normalized
