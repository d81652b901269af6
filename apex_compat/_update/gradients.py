"""One scaled backward pass: setting earlier gradients aside, then unscaling and adding the new."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from apex_compat import _torch_private
from apex_compat._kernels import step as kernels

Scale = float | Tensor
#: A parameter, its new gradient, the earlier total, and memory for the result.
_Row = tuple[Tensor, Tensor, Tensor | None, Tensor | None]

#: On a half gradient that a scaled pass left behind: its version at that time.
_SCALED_AT = "_amp_scaled_at"


class ScaledGradients:
    """The gradients of some parameters while the model's ``.grad`` holds scaled values."""

    def __init__(
        self, weights: list[Tensor], masters: list[Tensor], own: list[Tensor], scale: Scale
    ) -> None:
        self.weights, self.masters, self.own, self.scale = weights, masters, own, scale
        self._earlier: list[Tensor | None] = [None] * len(own)

    def set_earlier_aside(self, copy: bool) -> None:
        """Clear the model's gradients. ``copy`` is for memory that DDP is about to write to."""
        self._earlier = [param.grad for param in self.own]
        if copy:
            self._earlier = [None if grad is None else grad.clone() for grad in self._earlier]
        clear(self.own)
        clear(self.weights)

    @torch.no_grad()
    def scale_earlier(self) -> None:
        """Put the earlier gradients back in the model, scaled, so that DDP reduces them too."""
        for weight, master in zip(self.weights, self.masters, strict=True):
            grad, master.grad = master.grad, None
            weight.grad = None if grad is None else (grad * self.scale).to(weight.dtype)
        for grad in grads_of(self.own):
            grad.mul_(self.scale)

    def discard(self) -> None:
        """Go back to the gradients that were set aside."""
        clear(self.weights)
        for param, earlier in zip(self.own, self._earlier, strict=True):
            param.grad = earlier

    def unscale(self, overflow: Tensor | None) -> None:
        """Leave the unscaled totals with the masters and the own parameters."""
        add_to_masters(self.weights, self.masters, self.scale, overflow)
        rows: list[_Row] = []
        for param, earlier in zip(self.own, self._earlier, strict=True):
            if (grad := param.grad) is not None:
                rows.append((param, grad, earlier, grad if earlier is None else earlier))
            elif earlier is not None:
                param.grad = earlier
        _accumulate(rows, self.scale, overflow)


def add_to_masters(
    weights: Sequence[Tensor], masters: Sequence[Tensor], scale: Scale, overflow: Tensor | None
) -> None:
    """Add the weights' gradients, unscaled, to their masters'. The former stay as they are."""
    rows: list[_Row] = []
    for weight, master in zip(weights, masters, strict=True):
        if (grad := weight.grad) is not None:
            earlier = master.grad
            rows.append((master, grad, earlier, earlier))
            vars(grad)[_SCALED_AT] = _torch_private.version(grad)
    _accumulate(rows, scale, overflow)


def _accumulate(
    rows: list[_Row],
    scale: Scale,
    overflow: Tensor | None,
) -> None:
    grads, olds, outs = [], [], []
    for param, grad, earlier, out in rows:
        if grad.is_sparse or (earlier is not None and earlier.is_sparse):
            param.grad = _sparse_total(grad.to(param.dtype), earlier, scale, overflow)
            continue
        param.grad = out = torch.empty_like(param) if out is None else out
        grads.append(grad)
        olds.append(earlier)
        outs.append(out)
    if grads:
        kernels.unscale(grads, outs, scale, overflow, olds if any(map(_exists, olds)) else None)


@torch.no_grad()
def _sparse_total(
    grad: Tensor, earlier: Tensor | None, scale: Scale, overflow: Tensor | None
) -> Tensor:
    grad = grad.clone()
    kernels.unscale([grad], [grad], scale, overflow)
    if earlier is None:
        return grad
    return earlier + grad if grad.is_sparse else grad + earlier  # torch wants the dense one first


def _exists(tensor: Tensor | None) -> bool:
    return tensor is not None


def grads_of(params: Iterable[Tensor]) -> list[Tensor]:
    return [grad for param in params if (grad := param.grad) is not None]


def clear(params: Iterable[Tensor]) -> None:
    for param in params:
        param.grad = None


def zero(params: Iterable[Tensor]) -> None:
    dense = []
    for grad in grads_of(params):
        if grad.grad_fn is not None:
            grad.detach_()
        if grad.is_sparse:
            grad.zero_()
        else:
            dense.append(grad)
    if dense:
        torch._foreach_zero_(dense)


def stamps(weights: Iterable[Tensor]) -> list[tuple[Tensor, int] | None]:
    """Each weight's gradient and its version, for `mark_changed_as_scaled`."""
    return [None if (g := w.grad) is None else (g, _torch_private.version(g)) for w in weights]


def mark_changed_as_scaled(
    weights: Sequence[Tensor], before: Sequence[tuple[Tensor, int] | None]
) -> None:
    for old, new in zip(before, stamps(weights), strict=False):
        if new is not None and (old is None or old[0] is not new[0] or old[1] != new[1]):
            vars(new[0])[_SCALED_AT] = new[1]


def is_left_from_scaled_pass(grad: Tensor) -> bool:
    """Whether a half gradient is just as a scaled pass left it."""
    return bool(vars(grad).get(_SCALED_AT) == _torch_private.version(grad))
