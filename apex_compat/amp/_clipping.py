"""Warning when a script clips gradients that are still scaled. One gradient is monitored."""

import weakref
from collections.abc import Callable
from types import CodeType

import torch
from torch import Tensor

from apex_compat._policy import HALF_DTYPES
from apex_compat._torch_private import version
from apex_compat._update.masters import weight_behind
from apex_compat._update.readback import capturing
from apex_compat._update.states import Ready, Scaled
from apex_compat._update.stepper import Stepper

INSIDE_THE_BLOCK = (
    "gradients are clipped while they are still multiplied by the loss scale: inside scale_loss, "
    "or after a pass with delay_unscale. That shrinks them to almost nothing, or with master "
    "weights does nothing. Clip amp.master_params(optimizer) after the last block has ended."
)
_AFTER_THE_BLOCK = (
    "the gradients of model.parameters() changed after scale_loss, which has no effect. With "
    "master weights they are still scaled, and the optimizer does not read them. Clip or edit "
    "those of amp.master_params(optimizer)."
)
#: A gradient that shrinks by more than this factor counts as clipped. Averaging over ranks or
#: micro-batches shrinks it by less.
_CLIPPED = 256
#: Reading a gradient's values waits for the device, so the checks stop after this many.
_MAX_LOOKS = 8


class ClippingWatch:
    """Detects edits of one weight's gradient between backward and the step.

    That weight is the optimizer's last trainable one, or its last half one if it has any.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._weight: Callable[[], Tensor | None] = lambda: None
        self._grad: Callable[[], Tensor | None] = lambda: None
        self._last_version = 0
        #: The gradient's largest magnitude after backward. It is measured only after the script has
        #: been seen to edit a scaled gradient.
        self._peak: Tensor | None = None
        self._looks = 0

    def check(self, stepper: Stepper) -> None:
        """Check for an edit. Call at both ends of a ``scale_loss`` block, and before a step."""
        weight, state = self._weight(), stepper.state
        if weight is None:
            self._choose(stepper)
            return
        grad = self._grad()
        if grad is not None and grad is weight.grad and version(grad) != self._last_version:
            self._last_version = version(grad)
            if self._looks < _MAX_LOOKS and not (grad.is_sparse or capturing(grad.device)):
                if isinstance(state, Scaled):
                    self._judge_scaled(grad)
                elif (
                    isinstance(state, Ready)
                    and state.unmaterialized is None
                    and stepper.params.pairs.weights
                ):
                    self._judge_left_over(grad)

    def ignore_edits(self) -> None:
        """Ignore edits so far. Call after another optimizer's pass, where DDP may have made one."""
        if (grad := self._grad()) is not None:
            self._last_version = version(grad)

    def _choose(self, stepper: Stepper) -> None:
        weights = map(weight_behind, stepper.params.held())
        trained = [w for w in weights if type(w) is torch.nn.Parameter and w.requires_grad]
        weight = max(reversed(trained), key=lambda w: w.dtype in HALF_DTYPES, default=None)
        if weight is not None:
            self._weight = weakref.ref(weight)
            hook = weight.register_post_accumulate_grad_hook(self._note)
            weakref.finalize(stepper, hook.remove)

    def _note(self, weight: Tensor) -> None:
        if (grad := weight.grad) is not None:
            self._grad, self._last_version = weakref.ref(grad), version(grad)
            measure = 0 < self._looks < _MAX_LOOKS and not grad.is_sparse and grad.numel()
            self._peak = _peak(grad) if measure and not capturing(grad.device) else None

    def _judge_scaled(self, grad: Tensor) -> None:
        if self._peak is None:
            self._looks = max(self._looks, 1)
        elif self._peak.isfinite():
            self._looks += 1
            if 0 < _peak(grad) * _CLIPPED < self._peak:
                self._warn(INSIDE_THE_BLOCK)

    def _judge_left_over(self, grad: Tensor) -> None:
        if grad.any():  # zeroing the gradient is no mistake
            self._warn(_AFTER_THE_BLOCK)
            self._looks = _MAX_LOOKS


def is_clipper(code: CodeType) -> bool:
    """Whether this code belongs to a function that clips gradients.

    The file name is tested too, since before Python 3.12 a comprehension inside
    ``clip_grad_norm_`` runs in a frame with another name.
    """
    return "clip_grad" in code.co_name or code.co_filename.endswith("clip_grad.py")


def _peak(grad: Tensor) -> Tensor:
    return grad.detach().abs().max().float()
