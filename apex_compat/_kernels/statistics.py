"""Batch norm's statistics: keeping them finite, and merging those of several ranks."""

from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int32
from typing import Any

import torch
from torch import Tensor

from .lists import ListKernel, Rule
from .runtime import Backend, Entry, Family, Kernel, Pointer, mark_written, pack, struct

__all__ = ["keep_finite", "merge_ranks", "pooled"]

FAMILY = Family("statistics")


def keep_finite(values: Sequence[Tensor], backups: Sequence[Tensor]) -> None:
    """Back up each finite element, and put the backup in the place of each other one.

    No version counter moves, since a graph that is still to be run backward has saved the values.
    """
    KEEP_FINITE.apply(values, backups)


def merge_ranks(
    ranks: Tensor, running: Sequence[Tensor], momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, 1 / sqrt(variance + eps) and int32 count of the batches of all ranks together.

    Args:
        ranks: of shape [ranks, 3, channels]: each rank's means, biased variances and count.
        running: the running mean and variance to update, or nothing. They stay as they are if the
            ranks have at most one value in all, since raising an error would need a host read.
    """
    tensors = (ranks, *running)
    if not torch.compiler.is_compiling():
        kinds = {(type(t), t.dtype, t.device, t.is_contiguous()) for t in tensors}
        fits = all(each.shape == ranks.shape[2:] for each in running)
        if fits and kinds == {(Tensor, torch.float32, ranks.device, True)}:
            return MERGE_RANKS(ranks.device, ranks, running, momentum, eps)  # type: ignore[no-any-return]
        MERGE_RANKS.count_fallback("statistics that are not dense fp32")
    return _merge(ranks, running, momentum, eps)


def pooled(ranks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, biased variance and count of each channel, from what `merge_ranks` takes."""
    means, variances, counts = ranks.unbind(1)
    total = counts.sum(0)
    shares = counts / total.clamp(min=1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), total


def _keep_finite(r: Any, value: Tensor, backup: Tensor) -> dict[str, Tensor]:
    kept = torch.where(value.isfinite(), value, backup)
    return {"value": kept, "backup": kept}


KEEP_FINITE = ListKernel(
    FAMILY, "keep_finite", Rule(struct("KeepFinite"), "=value! =backup!", _keep_finite)
)


@torch.no_grad()
def _merge(
    ranks: Tensor, running: Sequence[Tensor], momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    mean, var, total = pooled(ranks)
    for old, new in zip(running, (mean, var * (total / (total - 1))), strict=False):
        old.copy_(torch.where(total > 1, old.to(new.dtype).lerp(new, momentum), old))
    return mean, (var + eps).rsqrt(), total[:1].int()


def _launch_merge(
    backend: Backend, ranks: Tensor, running: Sequence[Tensor], momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    size, _, channels = ranks.shape
    mean, invstd = ranks.new_empty(channels), ranks.new_empty(channels)
    samples = ranks.new_empty(1, dtype=torch.int32)
    tensors = (ranks, mean, invstd, samples, *(running or (None, None)))
    pointers = dict(zip(_MERGE_POINTERS, tensors, strict=True))
    args = pack(_MERGE.args, **pointers, size=size, channels=channels, momentum=momentum, eps=eps)
    backend.launch(_MERGE, args, grid=-(-channels // _MERGE.threads))
    mark_written(list(running))
    return mean, invstd, samples


def _merge_samples(device: torch.device) -> Iterator[tuple[Any, ...]]:
    for counts, tracked in (([0, 5, 2], True), ([3, 1], False), ([0, 1], True)):
        ranks = torch.arange(len(counts) * 900, dtype=torch.float32, device="cpu").view(-1, 3, 300)
        ranks = ranks % 11 / 8
        ranks[:, 2] = torch.tensor(counts, device="cpu")[:, None]
        running = [ranks[0, row].to(device, copy=True) for row in (1, 0) if tracked]
        yield ranks.to(device), running, 0.25, 0.01


_MERGE_POINTERS = ["ranks", "mean", "invstd", "samples", "running_mean", "running_var"]
_MERGE = Entry(
    "merge_ranks",
    struct(
        "MergeRanks",
        **dict.fromkeys(_MERGE_POINTERS, Pointer),
        size=c_int32,
        channels=c_int32,
        momentum=c_float,
        eps=c_float,
    ),
)
MERGE_RANKS = Kernel(
    FAMILY,
    "merge_ranks",
    entries=[_MERGE],
    native=_launch_merge,
    definition=_merge,
    samples=_merge_samples,
)
