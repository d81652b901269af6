"""Calling a multi-tensor function with a fixed chunk size."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

__all__ = ["MultiTensorApply"]


class MultiTensorApply:
    """Calls ``op(chunk_size, flag, tensor_lists, *args)``."""

    #: Our ``amp_C`` needs no build, so this is False only if a script sets it so.
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> None:
        """Raise unless `available`."""
        if not self.available:
            raise RuntimeError("MultiTensorApply.available was set to False, so it cannot be used.")

    def __call__(
        self,
        op: Callable[..., Any],
        noop_flag_buffer: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        *args: Any,
    ) -> Any:
        self.check_avail()
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)
