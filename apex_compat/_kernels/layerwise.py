"""The update rules that need norms of whole tensors, and so take more than one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import updates, vectors
from .lists import Column

__all__ = ["check_norm_type", "clip_factor", "lamb", "norms", "novograd"]


def clip_factor(norm: float | Tensor, limit: float | Tensor) -> float | Tensor:
    """What brings a norm down to a limit. A limit of 0 is none."""
    over = (norm > limit) & (limit > 0)
    if isinstance(over, Tensor):
        return torch.where(over, limit / norm, 1.0)
    return limit / norm if over else 1.0


def lamb(
    lists: Sequence[Column],
    copies: Column,
    *,
    lr: float | Tensor,
    trust: bool,
    skip: Tensor | None,
    **args: Any,
) -> Tensor:
    """One LAMB step on lists of gradients, parameters and both moments.

    The gradients receive the updates. Returns the norms of each parameter and of its update.
    """
    grads, params = lists[:2]
    sizes = updates.LAMB_DIRECTION.apply(*lists, grads, skip=skip, decays=None, **args).sqrt_()
    updates.LAMB_APPLY.apply(
        grads, params, copies, skip=skip, lr=lr, norms=sizes if trust else None
    )
    return sizes


def check_norm_type(norm_type: int) -> None:
    """Raise unless NovoGrad knows this norm."""
    if norm_type not in (0, 2):
        raise RuntimeError(
            f"NovoGrad's norm_type is {norm_type}. Use 2, or 0 for the largest magnitude."
        )


def norms(tensors: Sequence[Tensor], norm_type: int) -> Tensor:
    """NovoGrad's norm of each tensor."""
    return vectors.squared_norms(tensors).sqrt_() if norm_type else vectors.max_norms(tensors)


def novograd(
    lists: Sequence[Any],
    running: Tensor,
    *,
    norm_type: int,
    inside_moment: bool,
    weight_decay: float,
    skip: Tensor | None,
    **args: Any,
) -> None:
    """One NovoGrad step on lists of gradients, parameters, moments and copies.

    ``running`` holds the running norm of each gradient, and is updated.
    """
    beta2, gain2 = args["beta2"], args["gain2"]
    current = norms(lists[0], norm_type).to(running.device)
    if norm_type:
        blended = (beta2 * running.square() + gain2 * current.square()).sqrt_()
    else:
        blended = beta2 * running + gain2 * current
    if skip is not None:
        blended = torch.where(skip.to(running.device) != 0, running, blended)
    running.copy_(blended)
    updates.NOVOGRAD.apply(
        *lists,
        skip=skip,
        grad_factor=1.0,
        norms=running,
        inside_moment=inside_moment,
        **updates.weight_decay(weight_decay, not inside_moment),
        **args,
    )
