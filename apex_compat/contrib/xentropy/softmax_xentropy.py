"""Cross entropy that keeps no fp32 copy of 16-bit logits for backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex_compat import xentropy_cuda

__all__ = ["SoftmaxCrossEntropyLoss"]


class SoftmaxCrossEntropyLoss(torch.autograd.Function):
    """The fp32 loss of each row of ``logits`` [N, K], for int64 ``labels`` [N].

    Rows whose label is ``padding_idx`` give zero. The default of 0 therefore ignores class 0.
    ``half_to_float`` asked apex to save each row's log-sum-exp in fp32, which is always done here.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        padded = labels == padding_idx
        # A negative label that is not padding becomes one that the index check refuses.
        labels = labels.masked_fill(labels < 0, logits.size(-1)).masked_fill_(padded, 0)
        loss, log_sum = xentropy_cuda.forward(logits, labels, smoothing, True)
        ctx.save_for_backward(logits, log_sum, labels, padded)
        ctx.smoothing = smoothing
        return loss.masked_fill_(padded, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, log_sum, labels, padded = ctx.saved_tensors
        grad = xentropy_cuda.backward(grad_loss, logits, log_sum, labels, ctx.smoothing)
        return grad.masked_fill_(padded[:, None], 0), None, None, None, None
