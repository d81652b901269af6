"""Softmax of scaled and masked scores along the last axis, and its gradient, for any row length.

Tensors are contiguous, and their last two axes are queries and keys. ``causal`` ends row i at
column i. A mask is [batch or 1, 1, queries, keys] beside scores of [batch, heads, queries, keys].
"""

import math
from collections.abc import Iterator
from ctypes import c_float, c_int32, c_int64
from typing import Any

import torch
from torch import Tensor

from .runtime import Backend, Entry, Family, Kernel, Pointer, pack, struct
from .windows import DTYPES, VARIANTS, blocks_for, dense, exact_values, lanes_for, wide

FAMILY = Family("softmax")

#: What a masked score becomes.
MASKED = -10000.0

#: ``kThreads`` in cuda/softmax.cu.
_THREADS = 128

_ROWS = struct(
    "Rows",
    **dict.fromkeys(["count", "length", "queries"], c_int64),
    causal=c_int32,
    scale=c_float,
    team=c_int32,
)
_FORWARD_ARGS = struct(
    "SoftmaxArgs",
    rows=_ROWS,
    **dict.fromkeys(["input", "output", "mask"], Pointer),
    rows_per_mask=c_int64,
    scratch=Pointer,
    bands=c_int32,
)
_BACKWARD_ARGS = struct(
    "SoftmaxGradientArgs", rows=_ROWS, **dict.fromkeys(["grad", "output", "d_input"], Pointer)
)
_FORWARD = Entry("scaled_softmax", _FORWARD_ARGS, VARIANTS[:3], _THREADS)
_BACKWARD = Entry("scaled_softmax_gradient", _BACKWARD_ARGS, VARIANTS[:3], _THREADS)


def forward(input: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """The probabilities, in the input's dtype. The tensors may have any strides."""
    mask = None if mask is None else mask.contiguous().view(torch.uint8)
    return _run(FORWARD, input.contiguous(), mask, scale, causal)


def backward(grad: Tensor, output: Tensor, scale: float, causal: bool) -> Tensor:
    """The gradient of the scores, in the output's dtype. The tensors may have any strides."""
    dtype = torch.promote_types(grad.dtype, output.dtype)
    return _run(BACKWARD, dense(grad, dtype), dense(output, dtype), scale, causal).to(output.dtype)


def _run(kernel: Kernel, first: Tensor, *rest: Any) -> Tensor:
    if first.numel() == 0:
        return torch.empty_like(first)
    if first.dtype is torch.float64:
        kernel.count_fallback("the tensors are fp64")
        return kernel.definition(first, *rest)
    return kernel(first.device, first, *rest)


def _above_diagonal(scores: Tensor) -> Tensor:
    return scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu_(1)


def _define_forward(input: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    scores = input.to(wide(input.dtype)) * scale
    if causal:
        unused = _above_diagonal(scores)
        scores.masked_fill_(unused, -math.inf)
    elif mask is not None:
        scores.masked_fill_(mask == 1, MASKED)
        unused = (mask == 1).all(-1, keepdim=True)
    else:
        return scores.softmax(-1).to(input.dtype)
    return scores.softmax(-1).masked_fill_(unused, 0).to(input.dtype)


def _define_backward(grad: Tensor, output: Tensor, scale: float, causal: bool) -> Tensor:
    dy, y = (tensor.to(wide(tensor.dtype)) for tensor in (grad, output))
    products = (dy * y).tril_() if causal else dy * y
    d_input = (dy - products.sum(-1, keepdim=True)).mul_(y).mul_(scale)
    return (d_input.tril_() if causal else d_input).to(output.dtype)


def _launch(backend: Backend, entry: Entry, scores: Tensor, **fields: Any) -> None:
    """On CUDA, a row gets enough threads to hold it in registers, and to fill a line of cache."""
    queries, length = scores.shape[-2:]
    count, per_pack = scores.numel() // length, 16 // scores.element_size()
    packs, held = (length, 16) if length % per_pack else (length // per_pack, 4)  # kHeld
    team = max(lanes_for(packs, 8), lanes_for(blocks_for(packs, held), _THREADS))
    args = pack(entry.args, count=count, length=length, queries=queries, team=team, **fields)
    backend.launch(entry, args, (scores.dtype,), blocks_for(count * team, _THREADS))


def _native_forward(
    backend: Backend, input: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    output, length = torch.empty_like(input), input.size(-1)
    rows, scratch, bands = input.numel() // length, None, 0
    if backend.target == "cpu":
        bands = min(torch.get_num_threads(), rows, blocks_for(input.numel(), 1 << 14))
        scratch = input.new_empty((bands, 16 * blocks_for(length, 16)), dtype=torch.float32)
    tensors = {"input": input, "output": output, "mask": mask, "scratch": scratch}
    sizes = {"rows_per_mask": rows if mask is None else rows // len(mask), "bands": bands}
    _launch(backend, _FORWARD, input, scale=scale, causal=causal, **tensors, **sizes)
    return output


def _native_backward(
    backend: Backend, grad: Tensor, output: Tensor, scale: float, causal: bool
) -> Tensor:
    d_input = torch.empty_like(output)
    tensors = {"grad": grad, "output": output, "d_input": d_input}
    _launch(backend, _BACKWARD, output, scale=scale, causal=causal, **tensors)
    return d_input


def _examples(device: torch.device) -> Iterator[tuple[Tensor, bool]]:
    """Whole packs and odd lengths: in part of a warp, in two warps, and beyond the registers."""
    for dtype in DTYPES[:3]:
        for side in (5, 16):
            yield exact_values((2, side, side), dtype, device), True
        for length in (7, 1032, 4104, 2051):
            yield exact_values((2, 1, 2 if length < 2000 else 1, length), dtype, device), False


def _forward_samples(device: torch.device) -> Iterator[tuple[Any, ...]]:
    for scores, causal in _examples(device):
        mask = None if causal else (scores.flip(-1) > 0.5).to(torch.uint8)
        if mask is not None:
            mask[0, 0, 0] = 1
        yield scores, mask, 1.5, causal


def _backward_samples(device: torch.device) -> Iterator[tuple[Any, ...]]:
    for grad, causal in _examples(device):
        yield grad, grad.flip(-1).abs() / 64, 1.5, causal


def _scores(device: torch.device) -> Tensor:
    return exact_values((2, 4, 256, 512), torch.float16, device)


FORWARD = Kernel(
    FAMILY,
    _FORWARD.function,
    entries=[_FORWARD],
    native=_native_forward,
    definition=_define_forward,
    samples=_forward_samples,
    workload=lambda device: (_scores(device), (_scores(device)[:, :1] > 0.5).byte(), 0.5, False),
)
BACKWARD = Kernel(
    FAMILY,
    _BACKWARD.function,
    entries=[_BACKWARD],
    native=_native_backward,
    definition=_define_backward,
    samples=_backward_samples,
    workload=lambda device: (_scores(device), _scores(device).abs() / 256, 0.5, False),
)
