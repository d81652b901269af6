"""The op table: which ops amp casts besides those that autocast does.

Each listed op gets a kernel in torch's dispatcher, so other ops are not slowed down.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from apex_compat import _torch_private, _torch_support
from apex_compat._patches import SCOPES, Undo
from apex_compat._policy import HALF_DTYPES
from apex_compat._scope import op_rules, scope_key, state
from apex_compat._scope.nested import widen
from apex_compat._scope.op_rules import each

#: Products, which gain from tensor cores.
HALF = "addmv addr chain_matmul convolution einsum linalg_multi_dot mv".split()

#: Ops whose results leave the range of fp16, or that lose too much in it.
FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow reciprocal rsqrt sinh tan
    cumprod cumsum logsumexp std std_mean sum var var_mean
    cosine_similarity dist frobenius_norm linalg_matrix_norm linalg_vector_norm norm nuclear_norm
    pdist renorm
    log_softmax softplus ctc_loss
""".split()

#: Ops that one device cannot do in half, or whose inner products must not be autocast.
FP32 += """
    cholesky cholesky_inverse cholesky_solve geqrf inverse lu_solve orgqr ormqr pinverse qr svd
    triangular_solve _lu_with_info linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eig
    linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex
    linalg_lstsq linalg_matrix_exp linalg_matrix_rank linalg_pinv linalg_qr linalg_solve linalg_svd
    linalg_svdvals linalg_tensorinv linalg_tensorsolve
    nanquantile quantile fractional_max_pool2d fractional_max_pool3d grid_sampler_2d grid_sampler_3d
    native_group_norm
""".split()

#: Ops that need one dtype throughout, and take the widest they are given.
WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot index_copy index_put scatter_add tensordot vdot
""".split()

_FFTS = [f"fft_{kind}fft{dims}" for kind in ("", *"i r ir h ih".split()) for dims in ("", "2", "n")]

# The lists above apply at O1 and O4, where the device's autocast has no cast for the op. The rules
# below run before autocast, on every device.
Rules = dict[Callable[..., Any], list[str]]

RULES: Rules = {
    # CUDA would give ComplexHalf, which soon overflows and which few ops take.
    op_rules.in_fp32: [*_FFTS, *"complex istft polar stft view_as_complex histc".split()],
    op_rules.through_fp32: "igamma igammac special_i1 special_i1e".split(),
    op_rules.in_place_through_fp32: "addr_ igamma_ igammac_".split(),
    op_rules.in_fp32_under_autocast: [
        "binary_cross_entropy",  # CUDA's autocast refuses it even in fp32
        "grid_sampler",  # CUDA's autocast leaves its coordinates in half
        "linalg_matrix_norm",  # CUDA's autocast gives it a half matrix to decompose
    ],
    op_rules.in_place_within_range: """
        cosh_ cumprod_ cumsum_ exp_ expm1_ pow_ reciprocal_ rsqrt_ sinh_ tan_
    """.split(),
    op_rules.cudnn_recurrent: [_torch_private.CUDNN_RNN],
    op_rules.embedding_bag: ["embedding_bag"],
}

#: Autocast already handles these ops, so the rules are registered only for a half-precision model.
RULES_WITHOUT_AUTOCAST: Rules = {
    op_rules.attention: ["scaled_dot_product_attention"],
    op_rules.norm: "group_norm layer_norm native_group_norm native_layer_norm".split(),
    # These accept mixed operands in forward, and raise in backward, where repair cannot act.
    op_rules.widest: """
        addr fractional_max_pool2d fractional_max_pool3d huber_loss mse_loss smooth_l1_loss
    """.split(),
}

Cast = Callable[[Sequence[Any], torch.dtype], Sequence[Any]]


def install(autocast: bool) -> None:
    """Register what a level with autocast needs, or one without. Each part is registered once."""
    if _torch_support.op_table.available():
        SCOPES.add("kernels for the op table's rules", _library(_register_rules, RULES))
        if autocast:
            SCOPES.add("autocast kernels for the op table's casts", _library(_register_casts))
        else:
            rules = _library(_register_rules, RULES_WITHOUT_AUTOCAST)
            SCOPES.add("kernels for the op table's rules without autocast", rules)


def _library(register: Callable[..., None], *args: Any) -> Callable[[], Undo]:
    def apply() -> Undo:
        libraries = [torch.library.Library("aten", "IMPL")]
        register(libraries[0], *args)
        return libraries.clear  # freeing the library unregisters its kernels

    return apply


def _register_rules(library: torch.library.Library, rules: Rules) -> None:
    for rule, names in rules.items():
        for op in (op for name in names for op in _overloads(name)):
            scope_key.register(library, op, rule)


def _register_casts(library: torch.library.Library) -> None:
    for names, cast in ((HALF, _to_half), (FP32, _to_fp32), (WIDEST, _to_widest)):
        for op in (op for name in names for op in _overloads(name)):
            for device_type, name in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
                if not _torch_private.has_kernel(op, name):
                    key = _torch_private.dispatch_key(name)
                    kernel = functools.partial(_kernel, op, cast, device_type, key)
                    library.impl(op, kernel, name, with_keyset=True)


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)  # older releases lack a few
    ops = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    ops = [op for op in ops if _torch_private.is_dispatched(op)]
    return [op for op in ops if name.endswith("_") or not _torch_private.is_mutating(op)]


def _kernel(
    op: Any, cast: Cast, device_type: str, key: Any, keyset: Any, *args: Any, **kwargs: Any
) -> Any:
    if state.local.state.region.dtype is None:  # the user's own autocast
        return _torch_private.fall_through(op, key, keyset, args, kwargs)  # your op, unchanged
    with _torch_private.without_key(key):
        operands = cast(args, torch.get_autocast_dtype(device_type))
        return op(*operands, **kwargs)  # your op: apex_compat has only cast its operands


def _to_half(args: Sequence[Any], half: torch.dtype) -> Sequence[Any]:
    return each(args, lambda t: t.to(half) if t.dtype in (torch.float32, *HALF_DTYPES) else t)


def _to_fp32(args: Sequence[Any], half: torch.dtype) -> Sequence[Any]:
    return each(args, widen)


def _to_widest(args: Sequence[Any], half: torch.dtype) -> Sequence[Any]:
    return each(args, widen) if op_rules.is_mixed(args) else args
