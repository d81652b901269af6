"""``scale_loss``, ``disable_casts``, and the handles that ``amp.init`` returns."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from apex_compat._scope import state
from apex_compat.amp._amp_state import _amp_state
from apex_compat.amp._global_casts import GlobalCasts
from apex_compat.amp._models import as_list
from apex_compat.amp._optimizers import is_managed, stepper_of
from apex_compat.amp._scaled_pass import scaled_pass
from apex_compat.amp.opt import OptimWrapper
from apex_compat.amp.scaler import LossScaler

__all__ = ["AmpHandle", "NoOpHandle", "disable_casts", "scale_loss"]


@contextlib.contextmanager
def scale_loss(
    loss: torch.Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[torch.Tensor]:
    """Yield the scaled loss to call ``backward`` on, then unscale the gradients.

    After the block, the gradients of ``amp.master_params(optimizer)`` are unscaled and added to
    those of earlier passes. If one overflowed, each optimizer's next step is skipped.

    Args:
        loss: the loss, in any floating dtype.
        optimizers: the optimizer, or a list of them, whose parameters get gradients from this loss.
        loss_id: which of the ``num_losses`` scales to use.
        model: is ignored, as in apex.
        delay_unscale: leave the gradients scaled, for the next pass to add to.
        delay_overflow_check: unscale, but do not update the loss scale until the next pass or step.
    """
    _amp_state.require_initialized("amp.scale_loss")
    given = as_list(optimizers)
    if not _amp_state.enabled and not (_amp_state.scaling and any(map(is_managed, given))):
        for optimizer in filter(is_managed, given):
            _amp_state.advice.check_scaling(stepper_of(optimizer), 1.0)
        yield loss
        return
    for optimizer in given:
        stepper_of(optimizer)  # setting up a new optimizer may replace loss_scalers
    scalers = _amp_state.loss_scalers
    if not hasattr(loss_id, "__index__") or not -len(scalers) <= loss_id < len(scalers):
        raise IndexError(
            f"loss_id is {loss_id!r}, but amp was initialized with num_losses={len(scalers)}. "
            f"Use an id from 0 to {len(scalers) - 1}, or raise num_losses."
        )
    loss_id %= len(scalers)
    yield from scaled_pass(
        loss, optimizers, loss_id, scalers[loss_id], delay_unscale, delay_overflow_check
    )


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Turn off autocast and the function casts in this thread. Nothing is cast back to fp32."""
    with state.Change(state.here().paused()):
        yield


class NoOpHandle:
    """What ``amp.init(enabled=False)`` returns."""

    has_cache = False
    verbose = False

    def is_active(self) -> bool:
        return False

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> OptimWrapper:
        return OptimWrapper(optimizer, self, num_loss)

    @contextlib.contextmanager
    def scale_loss(self, loss: torch.Tensor, optimizer: Any) -> Iterator[torch.Tensor]:
        yield loss

    def new_scalers(self, count: int) -> list[LossScaler]:
        return []

    def _disable_casts(self) -> contextlib.AbstractContextManager[None]:
        return disable_casts()

    def _clear_cache(self) -> None:
        torch.clear_autocast_cache()

    def _deactivate(self) -> None:
        """There is nothing to undo."""


class AmpHandle(NoOpHandle):
    """What ``amp.init()`` returns. ``enable_caching`` and ``verbose`` change no result."""

    def __init__(
        self,
        loss_scale: float | str = "dynamic",
        enable_caching: bool = True,
        verbose: bool = False,
    ) -> None:
        self.has_cache, self.verbose = enable_caching, verbose
        #: Always empty: no half copy of a weight outlives a forward pass.
        self.cache: dict[torch.Tensor, torch.Tensor] = {}
        self.casts: GlobalCasts | None = None
        self._loss_scale = loss_scale
        self._default_scaler = LossScaler(loss_scale)

    def is_active(self) -> bool:
        return not state.local.state.region.paused

    @contextlib.contextmanager
    def scale_loss(self, loss: torch.Tensor, optimizer: Any) -> Iterator[torch.Tensor]:
        yield from scaled_pass(loss, optimizer, 0, self._default_scaler)

    def new_scalers(self, count: int) -> list[LossScaler]:
        return [LossScaler(self._loss_scale) for _ in range(count)]

    def remove_cache(self, param: torch.Tensor) -> None:
        self._clear_cache()

    def _deactivate(self) -> None:
        if self.casts is not None:
            self.casts.stop()
            self.casts = None
