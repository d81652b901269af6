"""Small helpers of torch's that scripts borrowed."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

__all__ = ["dataloader_iterator", "iter_tensors", "pointwise_loss", "zero_gradients"]


def iter_tensors(x: object, only_requiring_grad: bool = False) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        if x.requires_grad or not only_requiring_grad:
            yield x
    elif isinstance(x, Iterable) and not isinstance(x, str):
        for item in x:
            yield from iter_tensors(item, only_requiring_grad)


def zero_gradients(x: object) -> None:
    for tensor in iter_tensors(x):
        if tensor.grad is not None:
            tensor.grad.detach_().zero_()


def pointwise_loss(
    lambd: Callable[[Tensor, Tensor], Tensor],
    lambd_optimized: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
) -> Tensor:
    """The optimized form, which has no gradient for the target, takes the reduction as a number."""
    code = ("none", "mean", "sum").index(reduction)
    if not target.requires_grad:
        return lambd_optimized(*torch.broadcast_tensors(input, target), code)
    losses = lambd(input, target)
    return losses if reduction == "none" else getattr(losses, reduction)()


class dataloader_iterator:
    """``_DataLoaderIter(loader)``. Subclasses replaced its workers, which cannot be served."""

    def __new__(cls, loader: Any) -> Any:
        return torch.utils.data.DataLoader.__iter__(loader)

    def __init_subclass__(cls) -> None:
        raise TypeError(
            f"{cls.__name__} derives from _DataLoaderIter, whose attributes went in torch 1.2. "
            "Use a plain DataLoader, with a collate_fn or a batch_sampler for what it changes."
        )
