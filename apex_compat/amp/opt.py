"""The optimizer wrapper of the handle API."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from apex_compat.amp._scaled_pass import scaled_pass

__all__ = ["OptimWrapper"]


class OptimWrapper:
    """Wraps an optimizer. The nth ``scale_loss`` since the last step uses the nth loss scale."""

    def __init__(self, optimizer: Any, amp_handle: Any, num_loss: int) -> None:
        self._optimizer = optimizer
        self._scalers = amp_handle.new_scalers(num_loss)
        self._num_loss = num_loss
        self._loss_idx = 0

    @contextlib.contextmanager
    def scale_loss(self, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        if not self._scalers:
            yield loss
            return
        index = self._loss_idx
        if index >= self._num_loss:
            raise IndexError(
                f"This is loss {index + 1} since the last step, but the optimizer was wrapped with "
                f"num_loss={self._num_loss}. Raise num_loss."
            )
        yield from scaled_pass(loss, self._optimizer, index, self._scalers[index])
        self._loss_idx += 1

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._loss_idx = 0
        return self._optimizer.step() if closure is None else self._optimizer.step(closure)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._loss_idx = 0
        self._optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> Any:
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._optimizer.add_param_group(param_group)

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":  # not set yet while unpickling
            raise AttributeError(name)
        return getattr(self._optimizer, name)
