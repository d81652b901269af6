"""The private torch names that only the kernels use."""

import functools
from collections.abc import Callable, Sequence

import torch

__all__ = ["layout_guard", "stored_values"]


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """A fast test of whether as many tensors have these devices, dtypes, shapes and strides.

    It keeps no tensor alive. None if this torch has no such thing, which costs only time.
    """
    return _new_guard(tensors) if _guards_work() else None


def _new_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def _guards_work() -> bool:
    """Memory safety rests on this private class, so it has to show that it sees each change."""
    like = torch.empty(2, 2, dtype=torch.float32, device="cpu")
    others = [like.t(), like[:1], like.view(torch.int32), torch.empty_like(like, device="meta")]
    try:
        check = _new_guard([like])
        return check(like) and not any(map(check, others))
    except (AttributeError, TypeError, RuntimeError):
        return False


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """A view of the values of a sparse tensor, even of one that is not coalesced."""
    return sparse._values() if sparse.is_sparse else sparse.values()
