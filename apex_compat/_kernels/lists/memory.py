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


def order_of(tensor: torch.Tensor) -> tuple[tuple[int, int], ...]:
    """Equal for two dense tensors if equal offsets in them hold corresponding elements."""
    if tensor.is_contiguous():
        return ()
    return tuple([pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1])
