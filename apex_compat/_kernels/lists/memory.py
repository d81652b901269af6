"""How a tensor's elements lie in memory."""

import torch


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


def same_order(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether equal offsets in two tensors hold corresponding elements."""
    if a.is_contiguous():
        return b.is_contiguous()
    return a.shape == b.shape and (
        a.stride() == b.stride()
        or all(n == 1 or x == y for n, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))
    )
