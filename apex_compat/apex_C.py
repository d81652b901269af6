"""apex's ``apex_C`` extension: many tensors as one flat tensor, and back."""

from collections.abc import Sequence

import torch

__all__ = ["flatten", "unflatten"]


def flatten(bucket: Sequence[torch.Tensor]) -> torch.Tensor:
    """The 1-D concatenation of ``bucket``. For one contiguous tensor, a view of it."""
    pieces = [tensor.contiguous().view(-1) for tensor in bucket]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def unflatten(coalesced: torch.Tensor, bucket: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Consecutive views into ``coalesced``, shaped like ``bucket``."""
    needed = sum(tensor.numel() for tensor in bucket)
    if coalesced.dim() != 1 or coalesced.numel() < needed:
        raise RuntimeError(
            f"unflatten needs a 1-D tensor of at least {needed} elements, got shape "
            f"{tuple(coalesced.shape)}. Pass the tensors that it was flattened from."
        )
    views, start = [], 0
    for tensor in bucket:
        views.append(coalesced.narrow(0, start, tensor.numel()).view(tensor.shape))
        start += tensor.numel()
    return views
