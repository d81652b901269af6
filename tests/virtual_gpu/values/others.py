"""Dropout, the norms, and the few other ops whose CPU kernel is missing or would not do."""

import torch
import torch.nn.functional as F

from . import SCRATCH, dropout_factors, gradients, seed, values_of

aten = torch.ops.aten


@values_of("native_dropout")
def _dropout(x, p, train):
    """The CPU kernel takes no generator, so it would draw from the CPU's."""
    factors = dropout_factors(x, 0.0 if train is False else p, seed())
    return x * factors, factors != 0


@values_of("log_sigmoid_backward")
def _log_sigmoid_backward(grad, x, _buffer):
    """The CPU kernel reads a buffer that CUDA's forward does not make."""
    return grad * (-x).sigmoid()


@values_of("_embedding_bag_forward_only")
@values_of("_embedding_bag")
def _embedding_bag(weight, indices, offsets, *options):
    """The CPU kernel may leave out each index's bag, which CUDA's backward needs."""
    out, _, sizes, largest = aten._embedding_bag(weight, indices, offsets, *options)
    bags = torch.bucketize(torch.arange(len(indices)), offsets[: len(out)], right=True) - 1
    sizes = F.pad(sizes, (0, len(offsets) - len(sizes)))
    return out, bags, sizes, largest if largest.dim() == 2 else SCRATCH


@values_of("cudnn_batch_norm")
def _batch_norm(*arguments):
    return *torch.native_batch_norm(*arguments), SCRATCH


@values_of("cudnn_batch_norm_backward")
def _batch_norm_backward(x, grad, weight, running_mean, running_var, mean, invstd, eps, _reserve):
    statistics = (running_mean, running_var, mean, invstd)
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


@values_of("_fused_rms_norm_backward")
def _rms_norm_backward(grad, x, shape, rstd, weight, _wanted):
    dims = list(range(-len(shape), 0))
    rstd = rstd.view(*x.shape[: -len(shape)], *[1] * len(shape))
    unit, weighted = x * rstd, grad if weight is None else grad * weight
    d_x = (weighted - unit * (weighted * unit).mean(dims, keepdim=True)) * rstd
    return d_x, (grad * unit).reshape(-1, *shape).sum(0)


# The steps of torch's SyncBatchNorm


def _per_channel(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def _channels(x):
    return x.transpose(0, 1).flatten(1)


@values_of("batch_norm_stats")
def _statistics(x, eps):
    variance, mean = torch.var_mean(_channels(x), 1, correction=0)
    return mean, (variance + eps).rsqrt()


@values_of("batch_norm_gather_stats_with_counts")
def _gather_statistics(_x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
    if running_var is not None:
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@values_of("batch_norm_elemt")
def _normalize(x, weight, bias, mean, invstd, _eps):
    factor = invstd if weight is None else invstd * weight
    out = (x - _per_channel(mean, x)) * _per_channel(factor, x)
    return out if bias is None else out + _per_channel(bias, x)


@values_of("batch_norm_backward_reduce")
def _backward_sums(grad, x, mean, invstd, *_):
    total = _channels(grad).sum(1)
    centred = _channels(grad * (x - _per_channel(mean, x))).sum(1)
    return total, centred, centred * invstd, total.clone()


@values_of("batch_norm_backward_elemt")
def _backward_input(grad, x, mean, invstd, weight, total, centred, counts):
    count = counts.sum()
    slope = _per_channel(centred / count * invstd**2, x)
    factor = _per_channel(invstd if weight is None else invstd * weight, x)
    return (grad - _per_channel(total / count, x) - (x - _per_channel(mean, x)) * slope) * factor


# cuDNN samples only bilinearly, with zeros outside and aligned corners


@values_of("cudnn_grid_sampler")
def _grid_sample(x, grid):
    return F.grid_sample(x, grid, align_corners=True)


@values_of("cudnn_grid_sampler_backward")
def _grid_sample_backward(x, grid, grad):
    return tuple(gradients(lambda *inputs: [_grid_sample(*inputs)], [x, grid], [grad]))


values_of("mm.dtype")(lambda left, right, _dtype: left @ right)
values_of("bmm.dtype")(lambda left, right, _dtype: left @ right)
