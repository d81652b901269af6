"""Warnings about training that runs, but not as its author meant."""

import warnings
from typing import Any

import torch

from apex_compat._forward.probe import NonFiniteProbe
from apex_compat._kernels.step import BAD_LOSSES_TOLERATED

_MAX_NODES = 64
_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Slice", "Permute", "Transpose")


class LossAdvice:
    """Explains losses that stay non-finite, and a loss that half precision makes wrong."""

    def __init__(self) -> None:
        self._probe: NonFiniteProbe | None = None
        self._inspected: set[int] = set()
        self.latest: str | None = None

    def on_bad_losses(self, loss_id: int, count: int) -> None:
        if count == 0:
            self.stop_probe()
        elif count == 1:
            self._probe = self._probe or NonFiniteProbe()
        # On a GPU, news of several passes may arrive before the probe has seen a single one.
        elif self._probe and count > BAD_LOSSES_TOLERATED * (1 if self._probe.has_looked else 2):
            finding = self.stop_probe() or (
                "No module of the model gave a non-finite output, so check the loss function and "
                "its targets."
            )
            self.latest = (
                f"loss {loss_id} has been NaN or infinite {count} times in a row. No loss scale "
                f"can cure that. {finding}"
            )
            warnings.warn(f"apex_compat: {self.latest}", stacklevel=2)

    def stop_probe(self) -> str | None:
        probe, self._probe = self._probe, None
        return None if probe is None else probe.stop()

    def inspect_once(self, loss_id: int, loss: torch.Tensor) -> None:
        if loss_id in self._inspected:
            return
        self._inspected.add(loss_id)
        if _has_bce_of_half_sigmoid(loss.grad_fn):
            warnings.warn(
                "apex_compat: binary cross entropy is taken of a half-precision sigmoid, which "
                "rounds to exactly 1 from a logit of about 8, where the gradient vanishes. Drop "
                "the sigmoid and use BCEWithLogitsLoss.",
                stacklevel=4,
            )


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


def check_eps(optimizer: Any) -> None:
    """For an optimizer that keeps fp16 state for fp16 weights."""
    for group in optimizer.param_groups:
        eps = group.get("eps")
        lost = isinstance(eps, float) and eps > 0 and torch.tensor(eps).half().item() == 0
        if lost and any(param.dtype == torch.float16 for param in group["params"]):
            warnings.warn(
                f"apex_compat: eps={eps} is 0 in fp16, so {type(optimizer).__name__} will divide "
                "by zero where a gradient is small. Use eps=1e-4, master weights (opt_level "
                '"O2") or apex_compat.optimizers.FusedAdam.',
                stacklevel=4,
            )
            return
