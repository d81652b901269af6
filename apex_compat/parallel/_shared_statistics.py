"""Batch normalization of (N, C, ...) tensors with the statistics of all ranks.

It uses only kernels that torch has for both the CPU and CUDA, and never reads a value on the host.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

__all__ = ["Normalize", "Statistics", "gather_statistics"]


class Statistics(NamedTuple):
    """The mean and biased variance of each channel, over ``samples`` values, in at least fp32."""

    mean: torch.Tensor
    var: torch.Tensor
    samples: torch.Tensor


@torch.no_grad()
def gather_statistics(input: torch.Tensor, group: dist.ProcessGroup | None) -> Statistics:
    """Merge the statistics of every rank's ``input``, weighted by count, with one all_gather."""
    channels = input.size(1)
    dtype = torch.promote_types(input.dtype, torch.float32)
    local = input.new_zeros((3, channels), dtype=dtype)
    if input.numel():
        # The running statistics passed here only select the dtype of the result.
        local[0], local[1] = torch.batch_norm_update_stats(input, local[0], local[1], 0.0)
        local[2].fill_(input.numel() // channels)
    gathered = local.new_empty((dist.get_world_size(group), *local.shape))
    dist.all_gather(list(gathered), local, group=group)
    means, variances, counts = gathered.unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    var = (shares * (variances + (means - mean).square())).sum(0)
    return Statistics(mean, var, count)


class Normalize(torch.autograd.Function):
    """``weight * (x - mean) / sqrt(var + eps) + bias``, with the gradient through the statistics.

    The gradients of ``weight`` and ``bias`` are sums over this rank alone, like any other
    parameter's, for the data-parallel wrapper to average.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        mean: torch.Tensor,
        var: torch.Tensor,
        count: torch.Tensor,
        eps: float,
        group: dist.ProcessGroup | None,
    ) -> torch.Tensor:
        ctx.save_for_backward(input, weight, mean, (var + eps).rsqrt(), count)
        ctx.eps, ctx.group = eps, group
        return F.batch_norm(input, mean, var, weight, bias, training=False, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, weight, mean, invstd, count = ctx.saved_tensors
        if input.numel():
            _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
                grad.contiguous(), input, weight, None, None, mean, invstd,
                True, ctx.eps, [False, True, True],
            )  # fmt: skip
        else:
            grad_weight, grad_bias = torch.zeros_like(mean), torch.zeros_like(mean)
        grad_input = None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([grad_weight, grad_bias])
            dist.all_reduce(sums, group=ctx.group)
            # dx = scale * (dy - mean(dy) - (x - mean) * invstd * mean(dy * normalized x))
            scale = weight * invstd
            slope, offset = -scale * sums / count
            shape = (-1,) + (1,) * (input.dim() - 2)
            centered = input - mean.view(shape)
            torch.addcmul(offset.view(shape), centered, (slope * invstd).view(shape), out=centered)
            grad_input = centered.addcmul_(grad, scale.view(shape)).to(input.dtype)
        return grad_input, grad_weight, grad_bias, None, None, None, None, None
