"""The backward of ``F.linear``, for the autograd Functions that scripts subclass."""

from collections.abc import Sequence

from torch import Tensor

__all__ = ["linear_backward"]


def linear_backward(
    grad: Tensor, input: Tensor, weight: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of input, weight and bias, or None for those that are not ``needed``."""
    # Under autocast the saved tensors are wider than the product was.
    input, weight = input.to(grad.dtype), weight.to(grad.dtype)
    rows = grad.reshape(-1, weight.size(0))
    return (
        grad @ weight if needed[0] else None,
        rows.T @ input.reshape(-1, weight.size(1)) if needed[1] else None,
        rows.sum(0) if needed[2] else None,
    )
