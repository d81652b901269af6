"""amp's process-wide state, under the names that scripts know from apex."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from apex_compat import _kernels, _patches
from apex_compat._forward.records import Record, process
from apex_compat._policy import Policy
from apex_compat._update.journal import Journal
from apex_compat._update.stepper import Stepper
from apex_compat.amp._advice import LossAdvice

if TYPE_CHECKING:
    from apex_compat.amp._levels import Properties
    from apex_compat.amp.handle import AmpHandle
    from apex_compat.amp.scaler import LossScaler

__all__ = ["_amp_state", "master_params", "maybe_print"]


class AmpState:
    """The owner of everything that amp keeps for the whole process."""

    # Absent until `initialize`, because scripts test for them with hasattr.
    opt_properties: Properties
    loss_scalers: list[LossScaler]
    min_loss_scale: float | None
    max_loss_scale: float
    handle: AmpHandle

    def __init__(self) -> None:
        self.verbosity = 1
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.policy = Policy()
        self.steppers: weakref.WeakSet[Stepper] = weakref.WeakSet()
        self.regions: dict[tuple[str, int], Record] = {}
        self.advice = LossAdvice()
        self.journal = Journal(_print_skip, self.advice.on_bad_losses)

    @property
    def enabled(self) -> bool:
        return hasattr(self, "opt_properties") and bool(self.opt_properties.enabled)

    def require_initialized(self, what: str) -> None:
        if not hasattr(self, "opt_properties"):
            raise RuntimeError(
                f"{what} was called before amp.initialize. Call "
                "`model, optimizer = amp.initialize(model, optimizer, opt_level=...)` first."
            )

    def update_models(self) -> None:
        for stepper in list(self.steppers):
            stepper.params.update_model()

    def before_backward(self) -> None:
        """Note a plain pass, and unscale half gradients that it might add to."""
        steppers = list(self.steppers)
        plain = not any(stepper.gradients.in_block for stepper in steppers)
        for stepper in steppers:
            stepper.gradients.plain_backward |= plain
            if stepper.params.shortcut.deferred is not None:
                stepper.params.shortcut.end()

    def before_recasting(self) -> None:
        """Bring all masters and weights into line."""
        for stepper in list(self.steppers):
            stepper.params.leave_shortcut()
        self.update_models()

    def refresh_optimizers(self) -> None:
        for stepper in list(self.steppers):
            if stepper.params.ready:
                stepper.params.refresh()

    def reset(self) -> None:
        """Return to the state at import. Models wrapped so far need initializing again."""
        if hasattr(self, "handle"):
            self.handle._deactivate()
        self.advice.stop_probe()
        _patches.undo_all()
        process.reset()
        _kernels.reset_usage()
        self.__dict__ = vars(AmpState())


def maybe_print(msg: str, rank0: bool = False) -> None:
    """Print unless amp's verbosity is 0. With ``rank0``, only the first rank prints."""
    other_rank = rank0 and dist.is_available() and dist.is_initialized() and dist.get_rank() != 0
    if _amp_state.verbosity > 0 and not other_rank:
        print(msg)


def _print_skip(loss_id: int, scale: float) -> None:
    maybe_print(
        f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {scale}"
    )


def master_params(optimizer: Any) -> Iterator[torch.Tensor]:
    """The parameters that the optimizer updates: fp32 masters where there are any.

    Clip these after ``scale_loss``. Their gradients are unscaled at every level.
    """
    stash = getattr(optimizer, "_amp_stash", None)
    if stash is not None:
        stash.stepper.expose()
    for group in optimizer.param_groups:
        yield from group["params"]


_amp_state = AmpState()
