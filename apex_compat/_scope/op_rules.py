"""What happens to the few ops that torch gets wrong in 16 bits, with or without autocast.

Each rule is called in place of its op, as ``rule(op, *args, **kwargs)``.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex_compat import _torch_private
from apex_compat._policy import HALF_DTYPES
from apex_compat._scope import refusals, state
from apex_compat._scope.nested import saturated, widen

_MAX_MODE = 2


def each(args: Sequence[Any], convert: Callable[[Tensor], Tensor]) -> list[Any]:
    """An op's arguments with ``convert`` applied to each tensor."""
    return [
        convert(arg)
        if isinstance(arg, Tensor)
        else (each(arg, convert) if isinstance(arg, list) else arg)
        for arg in args
    ]


def is_mixed(args: Sequence[Any]) -> bool:
    """Whether an operand is fp32, so that half ones beside it need a cast."""
    return any(getattr(arg, "dtype", None) is torch.float32 for arg in args)


def in_fp32(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*each(args, widen), **kwargs)


def through_fp32(op: Any, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Compute in fp32 and round back to half, for an op that lacks a half kernel on some device."""
    dtypes = (arg.dtype for arg in (first, *args) if isinstance(arg, Tensor))
    dtype = functools.reduce(torch.promote_types, dtypes)
    result: Tensor = in_fp32(op, first, *args, **kwargs)
    return result.to(dtype) if dtype in HALF_DTYPES else result


def in_place_through_fp32(op: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = in_fp32(op, target, *args, **kwargs)
    return target.copy_(result) if target.dtype in HALF_DTYPES else result


def widest(op: Any, *args: Any, **kwargs: Any) -> Any:
    return in_fp32(op, *args, **kwargs) if is_mixed(args) else op(*args, **kwargs)


def norm(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Normalize a half input with fp32 weights and return half, as the CPU does. CUDA raises."""
    if x.dtype not in HALF_DTYPES or not is_mixed(args) or _is_autocast(x):
        return op(x, *args, **kwargs)
    result = in_fp32(op, x, *args, **kwargs)
    if isinstance(result, Tensor):
        return result.to(x.dtype)
    return result[0].to(x.dtype), *result[1:]


def embedding_bag(op: Any, weight: Tensor, *args: Any) -> Any:
    """CUDA has no bf16 backward for bags that take the maximum."""
    if not (weight.is_cuda and weight.dtype is torch.bfloat16 and args[3:4] == (_MAX_MODE,)):
        return op(weight, *args)
    bags, *rest = in_fp32(op, weight, *args)
    return bags.to(weight.dtype), *rest


def in_fp32_under_autocast(op: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _is_autocast(first):
        return op(first, *args, **kwargs)
    without = state.Scope.current(first.device.type).without_autocast()
    return without.run(in_fp32, op, first, *args, **kwargs)


def in_place_within_range(op: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run an in-place op such as ``exp_`` on fp16, and raise if the result overflows.

    The out-of-place op returns fp32, but this one must store fp16. apex always raised here.
    """
    amps = state.local.state.region.dtype is torch.float16 and _is_autocast(target)
    if amps and target.dtype is torch.float16 and not _is_capturing(target):
        with torch.no_grad():
            wide = in_fp32(op, target, *args, **kwargs)
            overflows = (wide.isfinite() & wide.half().isinf()).any()
        if overflows:
            name = op.name().partition("::")[2].partition(".")[0]
            raise NotImplementedError(
                f"The result of {name} does not fit the fp16 tensor that it is written to."
                f"{refusals.MARK}use {name.rstrip('_')}, which gives fp32."
            )
    return op(target, *args, **kwargs)  # type: ignore[no-any-return]


def attention(
    op: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """The CPU takes an fp32 mask beside half operands. CUDA's fused kernels refuse it."""
    mixed = mask is not None and mask.dtype is torch.float32 and query.dtype in HALF_DTYPES
    if mixed and query.is_cuda and not _is_autocast(query):
        mask = saturated(mask, query.dtype).to(query.dtype)
    return op(query, key, value, mask, *args, **kwargs)


def cudnn_recurrent(op: Any, x: Tensor, weights: list[Tensor], stride: int, *rest: Any) -> Any:
    """Autocast runs this op in fp16 even when it was asked for bf16."""
    if not _is_autocast(x) or torch.get_autocast_dtype("cuda") is not torch.bfloat16:
        return op(x, weights, stride, *rest)
    flat, h, c, *options = rest
    # torch has chosen cuDNN by the input's dtype. So only a bf16 input shows that cuDNN supports
    # bf16 on this GPU, and other inputs run in fp32.
    dtype = torch.float32 if x.dtype is torch.float16 else x.dtype
    x, h, c = each([x, h, c], lambda tensor: tensor.to(dtype))
    with state.Change(state.Scope.current("cuda").without_autocast()):
        if flat is None or flat.dtype is not dtype:
            weights = [weight.to(dtype, copy=True) for weight in weights]
            mode, hidden, projected, layers, batch_first, _, _, bidirectional, *_ = options
            layout = (stride, x.size(-1), mode, hidden, projected, layers, batch_first)
            with torch.no_grad():  # it moves the copies into the one buffer that cuDNN reads
                flat = _torch_private.flatten_rnn_weights(weights, *layout, bidirectional)
        return op(x, weights, stride, flat, h, c, *options)


def _is_autocast(tensor: Tensor) -> bool:
    return (tensor.is_cuda or tensor.is_cpu) and torch.is_autocast_enabled(tensor.device.type)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
