"""Warnings about training that runs, but not as its author meant. Each is given once."""

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from apex_compat._forward.casts import initialized
from apex_compat._forward.probe import NonFiniteProbe
from apex_compat._forward.process import process
from apex_compat._kernels.step import BAD_LOSSES_TOLERATED
from apex_compat._update import gradients
from apex_compat._update.journal import ScaleHistory
from apex_compat._update.stepper import Stepper
from apex_compat.amp._clipping import ClippingWatch

#: After this many halvings from 65536, the scale is so low that fp16 gradients underflow to zero.
_HOPELESS_OVERFLOWS = 40
_MAX_NODES = 64
_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Slice", "Permute", "Transpose")
_NO_WEIGHTS = (
    "the optimizer holds none of the model's weights, so the model will not train. Build the "
    "optimizer on the parameters of the very model that runs, not on a copy or a flat buffer."
)


class Advice:
    """Inspects backward passes and optimizer steps for common mistakes. It only warns.

    Attributes:
        latest: the last explanation of non-finite losses or gradients, for the report.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._inspected: set[int] = set()
        self._watches: weakref.WeakKeyDictionary[Stepper, ClippingWatch] = (
            weakref.WeakKeyDictionary()
        )
        self._trained: weakref.WeakSet[Stepper] = weakref.WeakSet()
        self.latest: str | None = None

    def on_pass(self, loss_id: int, history: ScaleHistory) -> None:
        count = history.bad_losses
        if count == 0:
            self.stop_probe()
            if history.overflows == _HOPELESS_OVERFLOWS:
                self._explain(
                    f"the gradients of loss {loss_id} have been NaN or infinite in "
                    f"{history.overflows} passes in a row, up to pass {history.passes}, although "
                    "the loss is finite. Lowering the loss scale does not help, so every step is "
                    "skipped. Look for a log, sqrt or division of a value that is 0 in half "
                    "precision, as in softmax(x).log(), and use log_softmax, an eps or "
                    "amp.keep_fp32() there. torch.autograd.detect_anomaly() names the op."
                )
        elif count == 1:
            process.probe = process.probe or NonFiniteProbe()
        # On a GPU, the results of several passes may reach the host before the probe has seen a
        # forward pass. Wait longer in that case.
        elif process.probe and count > BAD_LOSSES_TOLERATED * (
            1 if process.probe.has_looked else 2
        ):
            finding = self.stop_probe() or (
                "No module of the model gave a non-finite output, so check the loss function and "
                "its targets."
            )
            self._explain(
                f"loss {loss_id} has been NaN or infinite {count} times in a row. No loss scale "
                f"can cure that. {finding}"
            )

    def stop_probe(self) -> str | None:
        probe, process.probe = process.probe, None
        return None if probe is None else probe.finding

    def before_pass(
        self, loss_id: int, loss: torch.Tensor, steppers: Sequence[Stepper], loss_scale: Any
    ) -> None:
        for stepper in steppers:
            self.check_scaling(stepper, loss_scale)
            self._watch(stepper).check(stepper)
        if loss_id not in self._inspected and process.half_dtype is not None:
            self._inspected.add(loss_id)
            if _has_bce_of_half_sigmoid(loss.grad_fn):
                self._warn(
                    "binary cross entropy is taken of a half-precision sigmoid, which rounds to "
                    "exactly 1 from a logit of about 8, where the gradient vanishes. Drop the "
                    "sigmoid and use BCEWithLogitsLoss."
                )

    def after_backward(self, steppers: Sequence[Stepper]) -> None:
        """Call at the end of a ``scale_loss`` block, before the gradients are unscaled."""
        for stepper, watch in list(self._watches.items()):
            if stepper in steppers:
                watch.check(stepper)
            else:
                watch.ignore_edits()
        if steppers and not any(stepper in self._trained for stepper in steppers):
            params = [param for stepper in steppers for param in stepper.params.in_model()]
            if gradients.any_gradient(params) or _in_a_model(params):
                self._trained.update(steppers)
            else:
                self._warn(_NO_WEIGHTS)

    def before_step(self, stepper: Stepper) -> None:
        if stepper in self._watches:
            self._watches[stepper].check(stepper)

    def check_scaling(self, stepper: Stepper, loss_scale: Any) -> None:
        if stepper.loss_scale != loss_scale and _kind(stepper.loss_scale) != _kind(loss_scale):
            self._warn(
                f"an optimizer was set up with {_kind(stepper.loss_scale)}, but a later "
                f"amp.initialize has given all optimizers {_kind(loss_scale)}, as in apex. "
                "Initialize all models and optimizers in one call, or pass each call the same "
                "loss_scale."
            )

    def check_flat_buffers(self, weights: Iterable[torch.Tensor], held: list[torch.Tensor]) -> None:
        """Warn if the optimizers hold only a flat buffer of which the weights are views.

        Call before the model is cast, after which the weights no longer share that memory.
        """
        weights, ids = list(weights), set(map(id, held))
        loose = {_memory(weight) for weight in weights if id(weight) not in ids} - {0}
        if ids.isdisjoint(map(id, weights)) and not loose.isdisjoint(map(_memory, held)):
            self._warn(_NO_WEIGHTS)

    def check_eps(self, optimizer: Any) -> None:
        """Warn if ``eps`` rounds to 0 in an optimizer that keeps fp16 state for fp16 weights."""
        for group in optimizer.param_groups:
            eps = group.get("eps")
            lost = isinstance(eps, float) and eps > 0 and torch.tensor(eps).half().item() == 0
            if lost and any(param.dtype == torch.float16 for param in group["params"]):
                self._warn(
                    f"eps={eps} is 0 in fp16, so {type(optimizer).__name__} will divide by zero "
                    'where a gradient is small. Use eps=1e-4, master weights (opt_level "O2") or '
                    "apex_compat.optimizers.FusedAdam."
                )

    def check_bf16_option(self, obstacle: str) -> None:
        """Warn if ``--bf16`` was given. Call when the script is about to train in another dtype."""
        if os.environ.get("APEX_COMPAT_BF16") == "1":
            self._warn(f"--bf16 (APEX_COMPAT_BF16=1) has no effect, because {obstacle}")

    def _explain(self, problem: str) -> None:
        self.latest = problem
        self._warn(problem)

    def _watch(self, stepper: Stepper) -> ClippingWatch:
        if stepper not in self._watches:
            self._watches[stepper] = ClippingWatch(self._warn)
        return self._watches[stepper]


def _kind(loss_scale: Any) -> str:
    kinds = {"dynamic": "a dynamic loss scale", 1.0: "no loss scale"}
    return kinds.get(loss_scale, "a fixed loss scale")


def _memory(tensor: torch.Tensor) -> int:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if plain else 0


def _in_a_model(params: list[torch.Tensor]) -> bool:
    """Whether any of these parameters belongs to an initialized model.

    Also True if no model is known, as may happen under ``amp.init`` and in fp32.
    """
    models = [module for module, casts in initialized() if casts.root]
    ids = set(map(id, params))
    return not models or any(id(param) in ids for model in models for param in model.parameters())


def _has_bce_of_half_sigmoid(root: Any) -> bool:
    nodes = [root] if root is not None else []
    for node in nodes:  # the list grows as we go
        if node.name() == "BinaryCrossEntropyBackward0" and _is_widened_sigmoid(_operand(node)):
            return True
        if len(nodes) < _MAX_NODES:
            nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return False


def _is_widened_sigmoid(node: Any) -> bool:
    widened = False
    while node is not None and node.name().startswith(("ToCopy", *_RESHAPES)):
        widened = widened or node.name().startswith("ToCopy")
        node = _operand(node)
    return widened and node is not None and node.name() == "SigmoidBackward0"


def _operand(node: Any) -> Any:
    return node.next_functions[0][0]
