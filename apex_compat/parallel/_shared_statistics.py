"""Batch normalization of contiguous (N, C, ...) tensors with the statistics of all ranks.

On CUDA each pass over the batch is one of torch's fused kernels. Other devices lack those, and use
ordinary ops. No value is read on the host.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex_compat._kernels.statistics import pooled

__all__ = ["Normalize", "gather_ranks", "gather_statistics"]

Group = dist.ProcessGroup | None
#: Recent releases of torch have renamed this collective, and warn of its old name.
GATHER_INTO_TENSOR = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)


def gather_statistics(input: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, biased variance and count, over every rank's ``input``."""
    return pooled(gather_ranks(input, group))


@torch.no_grad()
def gather_ranks(input: Tensor, group: Group) -> Tensor:
    """Each rank's means, biased variances and count, as [ranks, 3, channels] in at least fp32."""
    channels = input.size(1)
    dtype = torch.promote_types(input.dtype, torch.float32)
    counts = input.new_full((channels,), input.numel() // channels, dtype=dtype)
    moments = (counts, counts)  # zeros, if this rank has no values
    if input.numel():
        # CUDA's results are fp32 in any case. The CPU's take the dtype of the running statistics.
        unused = (None, None) if input.is_cuda else input.new_zeros((2, channels), dtype=dtype)
        moments = torch.batch_norm_update_stats(input, unused[0], unused[1], 0.0)
    local = torch.stack([*moments, counts])
    gathered = local.new_empty((dist.get_world_size(group), *local.shape))
    if dist.get_backend(group) == "nccl":  # a list would cost a copy for each rank
        getattr(dist, GATHER_INTO_TENSOR)(gathered.flatten(0, 1), local, group=group)
    else:
        dist.all_gather(list(gathered), local, group=group)
    return gathered


class Normalize(torch.autograd.Function):
    """``weight * (x - mean) * invstd + bias``, with the gradient through the statistics.

    ``weight`` and ``bias`` have the dtype of the statistics, or are None. Their gradients are sums
    over this rank alone, like any other parameter's, for the data-parallel wrapper to average.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        count: Tensor,
        group: Group,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, invstd, count)
        ctx.group = group
        if not input.numel():
            return torch.empty_like(input)
        if input.is_cuda:
            return torch.batch_norm_elemt(input, weight, bias, mean, invstd, 0.0)
        scale = invstd if weight is None else weight * invstd
        ones = torch.ones_like(mean)
        return torch.native_batch_norm(input, scale, bias, mean, ones, False, 0.0, 0.0)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, invstd, count = ctx.saved_tensors
        grad, wanted = grad.contiguous(), ctx.needs_input_grad[:3]
        fused = input.is_cuda and input.numel() > 0
        reduce = torch.batch_norm_backward_reduce if fused else _reduce
        *sums, grad_weight, grad_bias = reduce(grad, input, mean, invstd, weight, *wanted)
        grad_input = None
        if wanted[0]:
            totals = torch.stack(sums)
            dist.all_reduce(totals, group=ctx.group)
            finish = torch.batch_norm_backward_elemt if fused else _input_gradient
            grad_input = finish(grad, input, mean, invstd, weight, totals[0], totals[1], count)
        grads = (grad_input, grad_weight, grad_bias)
        return *(g if w else None for g, w in zip(grads, wanted, strict=True)), *[None] * 4


def _reduce(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sums of ``dy`` and of ``dy * (x - mean)``, then the gradients of weight and bias."""
    centered, total = torch.zeros_like(mean), torch.zeros_like(mean)
    if input.numel():
        ones = torch.ones_like(mean)
        _, centered, total = torch.ops.aten.native_batch_norm_backward(
            grad, input, ones, None, None, mean, ones, True, 0.0, [False, True, True]
        )
    return total, centered, centered * invstd, total


def _input_gradient(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centered_total: Tensor,
    count: Tensor,
) -> Tensor:
    """``weight * invstd * (dy - mean(dy) - (x - mean) * invstd ** 2 * mean(dy * (x - mean)))``"""
    scale = invstd if weight is None else weight * invstd
    slope, offset = -scale * invstd * (invstd * centered_total) / count, -scale * total / count
    shape = (-1,) + (1,) * (input.dim() - 2)
    centered = input - mean.view(shape)
    torch.addcmul(offset.view(shape), centered, slope.view(shape), out=centered)
    return centered.addcmul_(grad, scale.view(shape)).to(input.dtype)
