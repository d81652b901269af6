"""fp32 stand-ins for the half tensors of a call that is run again."""

from collections.abc import Sequence
from typing import Any

import torch

from apex_compat import _torch_private
from apex_compat._policy import NARROW_DTYPES
from apex_compat._scope.nested import Mapper, saturated, widen


class Widened:
    """fp32 stand-ins for the half tensors of one call, and the way back from them."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor, int | None]] = {}
        self._originals: dict[int, torch.Tensor] = {}

    def __call__(self, value: Any) -> Any:
        return Mapper(self._widen)(value)

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def write_back(
        self, result: Any, also: Sequence[torch.Tensor] = (), saturate: bool = False
    ) -> Any:
        """Repeat in-place writes on the originals, which take their stand-ins' place in ``result``.

        Args:
            also: stand-ins known to be written although their version has not moved.
            saturate: store the largest finite value where a finite one is out of range.
        """
        written = {}
        for original, copy, before in self._copies.values():
            if version(copy) != before or any(copy is other for other in also):
                source = saturated(copy, original.dtype) if saturate else copy
                written[id(copy)] = original.copy_(source)
            elif may_be_statistics(original):
                original.data.copy_(copy)
        return Mapper(lambda tensor: written.get(id(tensor), tensor))(result)

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in NARROW_DTYPES:
            return tensor
        if id(tensor) not in self._copies:
            recording = torch.is_grad_enabled()
            # Inference tensors have no version counter, and we need one to see writes.
            with torch.inference_mode(False), torch.set_grad_enabled(recording):
                copy = widen(tensor)
            self._copies[id(tensor)] = (tensor, copy, version(copy))
            self._originals[id(copy)] = tensor
        return self._copies[id(tensor)][1]


def may_be_statistics(tensor: torch.Tensor) -> bool:
    """Kernels update running statistics without moving a version counter."""
    plain = tensor.layout is torch.strided and not tensor.is_inference()
    return plain and tensor.dim() == 1 and tensor.is_contiguous() and not tensor.requires_grad


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else _torch_private.version(tensor)
