"""The ops that apex or CUDA's autocast casts, added to the autocast of any device that lacks them.

Each becomes an autocast kernel, so other ops pay nothing. Outside amp's own regions the kernel
passes the call on untouched.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from apex_compat import _patches, _torch_private
from apex_compat._forward import state
from apex_compat._forward.nested import widen
from apex_compat._policy import HALF_DTYPES

#: Products, which gain from tensor cores.
HALF = "addmv addr chain_matmul convolution einsum linalg_multi_dot mv".split()

#: Ops whose results leave the range of fp16, or that lose too much in it.
FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow reciprocal rsqrt sinh tan
    cumprod cumsum logsumexp std std_mean sum var var_mean
    cosine_similarity dist frobenius_norm linalg_matrix_norm linalg_vector_norm norm nuclear_norm
    pdist renorm
    gelu log_softmax softmax softplus
    group_norm layer_norm native_layer_norm rms_norm
    grid_sampler upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa
    _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d
    ctc_loss
""".split()

#: Ops that need one dtype throughout, and take the widest they are given.
WIDEST = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot".split()

Cast = Callable[[Sequence[Any], torch.dtype], Sequence[Any]]
_FEATURE = "the op policy table"


def install() -> None:
    """Register the table, once."""
    has_kernel, keys = _torch_private.has_kernel, _torch_private.DispatchKey
    if _patches.applied(_FEATURE) or not _torch_private.available(_FEATURE, has_kernel, keys):
        return
    libraries = [torch.library.Library("aten", "IMPL")]
    _patches.remember(_FEATURE, libraries.clear)  # its kernels go when the library does
    for names, cast in ((HALF, _to_half), (FP32, _to_fp32), (WIDEST, _to_widest)):
        for op in (op for name in names for op in _overloads(name)):
            for device_type, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
                if not has_kernel(op.name(), key):
                    kernel = functools.partial(_kernel, op, cast, device_type, getattr(keys, key))
                    libraries[0].impl(op, kernel, key, with_keyset=True)


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)  # older releases lack a few
    ops = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in ops if _torch_private.is_functional_tensor_op(op)]


def _kernel(
    op: Any, cast: Cast, device_type: str, key: Any, keyset: Any, *args: Any, **kwargs: Any
) -> Any:
    if state.local.state.region.dtype is None:
        return _torch_private.fall_through(op, key, keyset, args, kwargs)
    with _torch_private.without_key(key):
        return op(*cast(args, torch.get_autocast_dtype(device_type)), **kwargs)


def _each(args: Sequence[Any], convert: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    return [
        convert(arg)
        if isinstance(arg, torch.Tensor)
        else (_each(arg, convert) if isinstance(arg, list) else arg)
        for arg in args
    ]


def _to_half(args: Sequence[Any], half: torch.dtype) -> Sequence[Any]:
    return _each(args, lambda t: t.to(half) if t.dtype in (torch.float32, *HALF_DTYPES) else t)


def _to_fp32(args: Sequence[Any], half: torch.dtype) -> Sequence[Any]:
    return _each(args, widen)


def _to_widest(args: Sequence[Any], half: torch.dtype) -> Sequence[Any]:
    mixed = any(getattr(arg, "dtype", None) is torch.float32 for arg in args)
    return _each(args, widen) if mixed else args
