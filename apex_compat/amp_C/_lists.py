"""The checks that apex made of its tensor lists."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._kernels.lists.memory import in_memory_order, is_dense

Lists = Sequence[Sequence[Tensor]]
Number = float | Tensor


def checked(flag: Tensor | None, lists: Lists, names: str) -> list[Any]:
    """One list per name, ready for a kernel. A last name that ends in "?" is None if left out."""
    wanted = names.split()
    if not len(wanted) - names.endswith("?") <= len(lists) <= len(wanted):
        raise RuntimeError(
            f"Expected the tensor lists [{', '.join(wanted)}], got {len(lists)} lists."
        )
    if flag is not None and (flag.dtype is not torch.int32 or flag.numel() != 1):
        raise RuntimeError(
            f"The flag must be an int32 tensor of one element, not {flag.dtype} {list(flag.shape)}."
        )
    sizes = [list(map(Tensor.numel, tensors)) for tensors in lists]
    if not sizes[0]:
        raise RuntimeError("The tensor lists are empty. Skip the call when there are no tensors.")
    for name, found in zip(wanted, sizes, strict=False):
        if found != sizes[0]:
            raise RuntimeError(
                f"Size mismatch: the tensors of {name} have {found} elements, and those of "
                f"{wanted[0]} have {sizes[0]}."
            )
    if len(devices := set(map(attrgetter("device"), chain(*lists)))) > 1:
        raise RuntimeError(
            f"The tensors must be on one device, not on {sorted(map(str, devices))}."
        )
    if not all(map(Tensor.is_floating_point, chain(*lists))):
        dtypes = sorted({str(tensor.dtype) for tensor in chain(*lists)})
        raise RuntimeError(f"The tensors must hold floating-point numbers, but have {dtypes}.")
    if not all(map(Tensor.is_contiguous, chain(*lists))):
        lists = [[_flat(tensor) for tensor in tensors] for tensors in lists]
    return [*map(list, lists), *[None] * (len(wanted) - len(lists))]


def _flat(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided or not is_dense(tensor):
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} is not contiguous or channels-last. "
            "Pass a contiguous copy of it."
        )
    return in_memory_order(tensor.detach())


def per_tensor(name: str, values: Tensor, count: int) -> Tensor:
    """One fp32 value for each tensor of a list."""
    if values.dtype is not torch.float32 or values.numel() != count:
        raise RuntimeError(
            f"{name} must hold {count} float32 values, not {values.numel()} of {values.dtype}."
        )
    return values.detach().view(-1)
