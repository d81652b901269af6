"""Clipping by the norm of all gradients together."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..._kernels import step, vectors

__all__ = ["clip_grad_norm_"]

_FUSED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """``torch.nn.utils.clip_grad_norm_``, but the 2-norm of 16-bit gradients is taken in fp32.

    Returns the norm before clipping.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    grads = [param.grad for param in parameters if param.grad is not None]
    fused = all(grad.dtype in _FUSED_DTYPES and not grad.is_sparse for grad in grads)
    if not (grads and fused and float(norm_type) == 2):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
    total = vectors.squared_norms(grads).sum().sqrt()
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of the gradients is non-finite ({total.item()}), so it cannot be "
            "clipped. Pass error_if_nonfinite=False to scale the gradients by it anyway."
        )
    step.multiply(grads, grads, (float(max_norm) / (total + 1e-6)).clamp(max=1.0))
    return total
