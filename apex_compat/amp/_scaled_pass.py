"""The body of every ``scale_loss``: amp's, a handle's and a wrapped optimizer's."""

from collections.abc import Iterator
from typing import Any

import torch

from apex_compat._forward.statistics import check_statistics
from apex_compat._scope import blocks
from apex_compat._update.backward import ScaledPass
from apex_compat.amp import _optimizers
from apex_compat.amp._amp_state import _amp_state
from apex_compat.amp._models import as_list
from apex_compat.amp.scaler import LossScaler


def scaled_pass(
    loss: torch.Tensor,
    optimizers: Any,
    loss_id: int,
    scaler: LossScaler,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[torch.Tensor]:
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"loss is a {type(loss).__name__}. Pass the tensor, without .item().")
    blocks.leave_script()  # repair's function mode would slow down each tensor access below
    steppers = list(dict.fromkeys(map(_optimizers.stepper_of, as_list(optimizers))))
    advice, journal = _amp_state.advice, _amp_state.journal
    advice.before_pass(loss_id, loss, steppers, _amp_state.loss_scale)
    if scaler.is_one and not any(stepper.params.use_masters for stepper in steppers):
        loss = loss.float()
        yield loss
        if _amp_state.policy.half_dtype is not None:
            journal.static_pass(loss_id, 1.0, loss.detach().sum())
            _after_pass()
        return
    scaled = ScaledPass(loss, loss_id, scaler, steppers, _amp_state.steppers, journal)
    try:
        yield scaled.scaled_loss
        advice.after_backward(steppers)
    except BaseException:
        scaled.abort()
        raise
    if delay_unscale:
        scaled.delay()
    else:
        scaled.unscale(move_scale=not delay_overflow_check)
    _after_pass()


def _after_pass() -> None:
    check_statistics()
    if _amp_state.policy.autocast_dtype is not None:  # the script may use half gradients from hooks
        blocks.watch_script()
