"""fp32 copies of the half tensors of a call that is run again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex_compat import _torch_private
from apex_compat._policy import NARROW_DTYPES
from apex_compat._scope.nested import Mapper, saturated, widen


def may_be_state(tensor: Tensor) -> bool:
    """Whether it may be a buffer or a weight, which a Function can edit unseen via ``.data``."""
    dense = tensor.layout is torch.strided and not tensor.is_nested and 0 not in tensor.stride()
    return dense and tensor.is_leaf and not tensor.is_inference()


def may_be_statistics(tensor: Tensor) -> bool:
    """Whether it may be a running statistic, which torch updates without changing its version."""
    return may_be_state(tensor) and tensor.dim() == 1 and not tensor.requires_grad


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else _torch_private.version(tensor)


class _Copy(NamedTuple):
    original: Tensor
    wide: Tensor
    version: int | None
    #: A copy of the original's values, to detect writes to ``wide`` that do not change its version.
    values: Tensor | None


class Widened:
    """fp32 copies of the half tensors of one call, and copying writes to them back.

    Args:
        compared: picks the tensors that the call may write to without changing their version
            counter. Writes to those are found by comparing values.
    """

    def __init__(self, compared: Callable[[Tensor], bool] = may_be_statistics) -> None:
        self._compared = compared
        self._copies: dict[int, _Copy] = {}
        self._originals: dict[int, Tensor] = {}

    def __call__(self, value: Any) -> Any:
        return Mapper(self._widen)(value)

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def write_back(self, result: Any, also: Sequence[Tensor] = (), saturate: bool = False) -> Any:
        """Copy in-place writes to the originals, which replace those copies in ``result``.

        Args:
            also: copies known to be written although their version counter has not changed.
            saturate: store the largest finite value where a finite one is out of range.
        """
        written = {}
        for original, wide, before, values in self._copies.values():
            if version(wide) != before or any(wide is other for other in also):
                source = saturated(wide, original.dtype) if saturate else wide
                written[id(wide)] = original.copy_(source)
            elif values is not None and wide.shape == original.shape:
                # Copy only changed elements: the call may also have written to the original itself.
                original.data.copy_(torch.where(wide.data != values, wide.data, original.data))
        return Mapper(lambda tensor: written.get(id(tensor), tensor))(result)

    def _widen(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in NARROW_DTYPES:
            return tensor
        if id(tensor) not in self._copies:
            recording = torch.is_grad_enabled()
            # Inference tensors have no version counter, and we need one to see writes.
            with torch.inference_mode(False), torch.set_grad_enabled(recording):
                wide = widen(tensor)
                if tensor.requires_grad and not wide.requires_grad:
                    wide.requires_grad_()  # Functions read it to learn which gradients to compute
            values = tensor.data.clone() if self._compared(tensor) else None
            self._copies[id(tensor)] = _Copy(tensor, wide, version(wide), values)
            self._originals[id(wide)] = tensor
        return self._copies[id(tensor)].wide
