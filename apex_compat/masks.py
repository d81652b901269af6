"""Masks of the days when they were uint8. ``run`` and ``migrate`` call this in your code."""

import torch
from torch import Tensor

__all__ = ["as_mask"]


def as_mask(mask: Tensor) -> Tensor:
    """The mask as a bool tensor, or an error if that would be a guess.

    ``~`` on uint8 was a logical not until torch 1.1, and is bitwise now. It turns 1 and 0 into 254
    and 255, which would both count as True. So a mask that is not bool has its values checked, and
    on a GPU that waits for the device. TorchScript can compile this function.
    """
    if not isinstance(mask, Tensor):
        return mask  # another library's, or a proxy of torch.fx
    if mask.dtype == torch.bool:
        return mask
    # What was inverted and then multiplied or added has no 254 left, but it has no zero either.
    was_true = (mask == 254) if mask.dtype == torch.uint8 else (mask == -2)
    if bool(was_true.any() | ((mask != 0).all() & (mask % 2 == 0).any())):
        raise RuntimeError(
            "apex_compat: this mask is not bool, and seems to have been inverted with ~, which "
            "was a logical not until torch 1.1 and is bitwise now. It would mask everything. "
            "Call .bool() where the mask is made, or pass --as-torch 1.1 to `apex-compat run`."
        )
    return mask.to(torch.bool)
