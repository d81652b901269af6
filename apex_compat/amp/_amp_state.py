"""amp's process-wide state, under the names that scripts know from apex."""

import atexit
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from apex_compat import _kernels, _patches
from apex_compat._forward import user_functions
from apex_compat._forward.process import process
from apex_compat._policy import Policy
from apex_compat._scope import blocks
from apex_compat._update.journal import Journal
from apex_compat._update.states import Scaled
from apex_compat._update.stepper import Stepper
from apex_compat.amp import _clipping
from apex_compat.amp._advice import Advice
from apex_compat.amp._levels import Properties
from apex_compat.amp.scaler import LossScaler

__all__ = ["_amp_state", "master_params", "maybe_print"]


@dataclass
class Scaling:
    """The scalers that one ``initialize`` asked for, and the models that it was given."""

    loss_scale: Any
    scalers: list[LossScaler]
    models: weakref.WeakSet[torch.nn.Module]


class AmpState:
    """The owner of everything that amp keeps for the whole process.

    Attributes:
        loss_scale: "dynamic" or the fixed scale that ``loss_scalers`` were made with.
        scaling: whether ``loss_scalers`` are in use.
        waiting: the scalers of an ``initialize`` that had no optimizer. They replace
            ``loss_scalers`` once an optimizer for that call's models is used.
        steppers: each optimizer's `Stepper`, as an ordered weak set, oldest first.
    """

    # Absent until `initialize`, because scripts test for them with hasattr.
    opt_properties: Properties
    loss_scalers: list[LossScaler]
    min_loss_scale: float | None
    max_loss_scale: float
    handle: Any

    def __init__(self) -> None:
        self.verbosity = 1
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.policy = Policy()
        self.loss_scale: Any = 1.0
        self.scaling = False
        self.waiting: Scaling | None = None
        self.steppers: weakref.WeakKeyDictionary[Stepper, None] = weakref.WeakKeyDictionary()
        self.journal = Journal(_print_skip, lambda *news: _amp_state.advice.on_pass(*news))
        self.advice = Advice(self.journal.warn)

    @property
    def enabled(self) -> bool:
        return hasattr(self, "opt_properties") and bool(self.opt_properties.enabled)

    def require_initialized(self, what: str) -> None:
        if not hasattr(self, "opt_properties"):
            raise RuntimeError(
                f"{what} was called before amp.initialize. Call "
                "`model, optimizer = amp.initialize(model, optimizer, opt_level=...)` first."
            )

    def start_scalers(self, scaling: Scaling) -> None:
        self.loss_scale, self.loss_scalers = scaling.loss_scale, scaling.scalers
        self.scaling, self.waiting = True, None
        for loss_id, scaler in enumerate(scaling.scalers):
            self.journal.scale_set(loss_id, scaler.value)

    def start_waiting_scalers(self, params: Iterable[torch.Tensor]) -> None:
        """Switch to the ``waiting`` scalers if any of these parameters is in their models.

        Call with the parameters of an optimizer that was not passed to ``initialize``.
        """
        if self.waiting is not None:
            theirs = (id(param) for model in self.waiting.models for param in model.parameters())
            if not set(map(id, params)).isdisjoint(theirs):
                self.start_scalers(self.waiting)

    def refresh_optimizers(self) -> None:
        for stepper in list(self.steppers):
            if stepper.params.made:
                stepper.params.refresh()

    def warn_if_bf16_ignored(self, wrapper: str, params: list[torch.Tensor]) -> None:
        """Warn that ``--bf16`` has no effect, if an FP16_Optimizer was given fp16 parameters."""
        if any(param.dtype is torch.float16 for param in params):
            self.advice.check_bf16_option(
                f"the script casts the model itself, for {wrapper}. Change its .half() calls to "
                ".bfloat16(), and use a loss scale of 1."
            )

    def reset(self) -> None:
        """Return to the state at import. Models wrapped so far need initializing again."""
        if hasattr(self, "handle"):
            self.handle._deactivate()
        blocks.leave_script()
        user_functions.forget_registered()
        _patches.undo(_patches.MODELS)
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

    Clip these after ``scale_loss``. Their gradients are unscaled at every opt level.
    """
    stash = getattr(optimizer, "_amp_stash", None)
    if stash is not None and stash.stepper.params.use_masters:
        stash.stepper.hand_out_masters()
        # While gradients are scaled the masters have none that ClippingWatch could see change. So
        # clipping that comes too early is detected by the name of the calling function.
        code = sys._getframe(1).f_code
        if isinstance(stash.stepper.state, Scaled) and _clipping.is_clipper(code):
            _amp_state.journal.warn(_clipping.INSIDE_THE_BLOCK)
    for group in optimizer.param_groups:
        yield from group["params"]


_amp_state = AmpState()


@atexit.register
def _report_last_steps(importer: int = os.getpid()) -> None:
    """Print pending overflow messages at exit, but not in a forked child, which cannot use CUDA."""
    if os.getpid() == importer:
        _amp_state.journal.flush()
