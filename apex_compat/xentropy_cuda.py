"""apex's ``xentropy_cuda`` extension: the two halves of cross entropy, without autograd.

With ``L = logsumexp(x)`` over the K classes of a row, and ``s = smoothing``, in fp32::

    loss = L - (1 - s) * x[label] - s * mean(x)
    dx = dloss * (softmax(x) - (1 - s) * onehot(label) - s / K)

Callers mask padded rows themselves. The result for a row with a negative label means nothing.
"""

import torch
from torch import Tensor

__all__ = ["backward", "forward"]


@torch.no_grad()
def forward(logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> list[Tensor]:
    """[loss, L] of each row. The loss is fp32, and so is L if ``half_to_float``."""
    if logits.dim() != 2 or labels.shape != logits.shape[:1]:
        raise RuntimeError(
            f"Cross entropy needs logits [N, K] and labels [N], got {list(logits.shape)} and "
            f"{list(labels.shape)}. Flatten the leading dimensions of both."
        )
    if not 0 <= smoothing <= 1:
        raise ValueError(f"smoothing must be between 0 and 1, got {smoothing}.")
    x = logits.float()
    log_sum = x.logsumexp(1)
    loss = (log_sum - x.gather(1, _columns(labels)).squeeze(1)) * (1 - smoothing)
    if smoothing:  # Otherwise a class that is masked with -inf would give 0 * inf.
        loss += (log_sum - x.mean(1)) * smoothing
    return [loss, log_sum if half_to_float else log_sum.to(logits.dtype)]


@torch.no_grad()
def backward(
    grad_loss: Tensor, logits: Tensor, log_sum: Tensor, labels: Tensor, smoothing: float
) -> Tensor:
    """The gradient of the logits, in their dtype."""
    grad = (logits - log_sum.float()[:, None]).exp_()
    if smoothing:
        grad -= smoothing / logits.size(1)
    grad.scatter_add_(1, _columns(labels), grad.new_full((len(labels), 1), smoothing - 1))
    return grad.mul_(grad_loss[:, None]).to(logits.dtype)


def _columns(labels: Tensor) -> Tensor:
    return labels.clamp(min=0)[:, None]
