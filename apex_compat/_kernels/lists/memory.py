"""How a tensor's elements lie in memory, and memory for a kernel's results."""

from collections.abc import Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

#: The latest results of `new_like` on the CPU, by the first tensor that it was given.
_latest = WeakIdKeyDictionary()


def new_like(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """``empty_like`` of each tensor, for a list whose results are dropped and made in every step.

    malloc returns a large free stretch to the system, and faulting it in again takes several times
    as long as filling it. So on the CPU each result is held until its successor is allocated. No
    tensor is reused, and one that the script has kept stays as it is.
    """
    if not tensors[0].is_cpu:
        return list(map(torch.empty_like, tensors))
    earlier, results = _latest.pop(tensors[0], []), []
    for tensor in tensors:
        del earlier[-1:]
        results.append(torch.empty_like(tensor))
    _latest[tensors[0]] = results[::-1]
    return results


def _by_stride(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order of dimensions."""
    return (
        tensor.is_contiguous()
        or tensor.is_contiguous(memory_format=torch.channels_last)
        or _by_stride(tensor).is_contiguous()
    )


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in one dimension, as memory holds them. A view if the tensor is dense."""
    return _by_stride(tensor).reshape(-1)


def order_of(tensor: torch.Tensor) -> tuple[tuple[int, int], ...]:
    """Equal for two dense tensors if equal offsets in them hold corresponding elements."""
    if tensor.is_contiguous():
        return ()
    return tuple([pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1])
