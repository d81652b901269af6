"""maskrcnn-benchmark's sigmoid focal loss, whose labels start at 1.

With z the logit where its class is the target, and its negative elsewhere::

    loss = -weight * sigmoid(-z) ** gamma * log(sigmoid(z))

The weight is alpha for the target, and 1 - alpha elsewhere. A target of 0 is the background, and a
negative one leaves its row out.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from apex_compat._kernels.windows import wide

from . import _checks

#: The original kept a target's probability at or above the smallest normal fp32.
_LEAST_LOG = math.log(torch.finfo(torch.float32).tiny)


@torch.no_grad()
def sigmoid_focalloss_forward(
    logits: Tensor, targets: Tensor, num_classes: int, gamma: float, alpha: float
) -> Tensor:
    """The loss of each logit, in at least fp32: an easy negative's is below the range of fp16."""
    _check(logits, targets, num_classes)
    is_target, z, log_p = _terms(logits, targets)
    losses = z.neg_().sigmoid_().pow_(gamma).mul_(log_p)
    losses *= _either(is_target, -alpha, alpha - 1, losses.dtype)
    return losses.masked_fill_(targets[:, None] < 0, 0)


@torch.no_grad()
def sigmoid_focalloss_backward(
    logits: Tensor, targets: Tensor, d_losses: Tensor, num_classes: int, gamma: float, alpha: float
) -> Tensor:
    """The gradient of the logits, in their dtype."""
    _check(logits, targets, num_classes)
    _checks.floating_beside("logits", logits, d_losses=d_losses)
    _checks.has_shape("d_losses", d_losses, logits.shape, "the logits'")
    is_target, z, log_p = _terms(logits, targets)
    log_p *= z.sigmoid()
    miss = z.neg_().sigmoid_()
    slopes = log_p.mul_(gamma).sub_(miss).mul_(miss.pow_(gamma))
    slopes *= _either(is_target, alpha, alpha - 1, slopes.dtype)
    return slopes.mul_(d_losses).masked_fill_(targets[:, None] < 0, 0).to(logits.dtype)


def _terms(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which logits are of the target, and new tensors of z and log(sigmoid(z))."""
    is_target = targets[:, None] == torch.arange(1, logits.size(1) + 1, device=logits.device)
    z = _either(is_target, 1, -1, wide(logits.dtype)).mul_(logits)
    log_p = F.logsigmoid(z)
    return is_target, z, log_p.masked_fill_(is_target & (log_p < _LEAST_LOG), _LEAST_LOG)


def _either(condition: Tensor, yes: float, no: float, dtype: torch.dtype) -> Tensor:
    return torch.full_like(condition, no, dtype=dtype).masked_fill_(condition, yes)


def _check(logits: Tensor, targets: Tensor, num_classes: int) -> None:
    _checks.floating_beside("logits", logits)
    _checks.has_shape("logits", logits, (*logits.shape[:1], num_classes), "[anchors, num_classes]")
    _checks.has_shape("targets", targets, logits.shape[:1], "one label for each row of logits")
    if targets.is_floating_point() or targets.device != logits.device:
        raise _checks.ArgumentError(
            f"targets is {targets.dtype} on {targets.device}, but must hold integers on "
            f"{logits.device}. Pass targets.to(logits.device, torch.int32)."
        )
