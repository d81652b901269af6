"""One scaled backward pass: setting earlier gradients aside, then unscaling and adding the new."""

from collections.abc import Callable, Iterable, Sequence
from types import NoneType

import torch
from torch import Tensor

from apex_compat._kernels import step as kernels
from apex_compat._torch_private import version

Scale = float | Tensor
NewGradient = Callable[[Tensor], Tensor]

#: On a half gradient that a scaled pass left behind: its version at that time.
_SCALED_AT = "_amp_scaled_at"


class ScaledGradients:
    """The gradients of some parameters while the model's ``.grad`` holds scaled values."""

    def __init__(
        self,
        weights: list[Tensor],
        masters: list[Tensor],
        own: list[Tensor],
        scale: Scale,
        new_gradient: NewGradient = torch.empty_like,
    ) -> None:
        self._new_gradient = new_gradient
        self.weights, self.masters, self.own, self.scale = weights, masters, own, scale
        self._earlier: list[Tensor | None] = [None] * len(own)

    def set_earlier_aside(self, copy: bool) -> None:
        """Clear the model's gradients. ``copy`` is for memory that DDP is about to write to."""
        self._earlier = [param.grad for param in self.own]
        if copy:
            self._earlier = [None if grad is None else grad.clone() for grad in self._earlier]
        if set(map(type, self._earlier)) - {NoneType}:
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
        add_to_masters(self.weights, self.masters, self.scale, overflow, self._new_gradient)
        grads, olds, outs = [], [], []
        for param, earlier in zip(self.own, self._earlier, strict=True):
            if (grad := param.grad) is None:
                param.grad = earlier
            elif grad.is_sparse or (earlier is not None and earlier.is_sparse):
                param.grad = _sparse_total(grad, earlier, self.scale, overflow)
            else:
                if earlier is not None:
                    param.grad = earlier
                grads.append(grad)
                olds.append(earlier)
                outs.append(grad if earlier is None else earlier)
        _unscale(grads, olds, outs, self.scale, overflow)


def add_to_masters(
    weights: Sequence[Tensor],
    masters: Sequence[Tensor],
    scale: Scale,
    overflow: Tensor | None,
    new_gradient: NewGradient,
) -> None:
    """Add the weights' gradients, unscaled, to their masters'. The former stay as they are."""
    grads, olds, outs = [], [], []
    for weight, master in zip(weights, masters, strict=True):
        if (grad := weight.grad) is None:
            continue
        setattr(grad, _SCALED_AT, version(grad))
        out = earlier = master.grad
        if grad.is_sparse or (earlier is not None and earlier.is_sparse):
            master.grad = _sparse_total(grad.float(), earlier, scale, overflow)
            continue
        if out is None:
            master.grad = out = new_gradient(master)
        grads.append(grad)
        olds.append(earlier)
        outs.append(out)
    _unscale(grads, olds, outs, scale, overflow)


def _unscale(
    grads: list[Tensor],
    olds: list[Tensor | None],
    outs: list[Tensor],
    scale: Scale,
    overflow: Tensor | None,
) -> None:
    if grads:
        accumulates = set(map(type, olds)) != {NoneType}
        kernels.unscale(grads, outs, scale, overflow, olds if accumulates else None)


@torch.no_grad()
def _sparse_total(
    grad: Tensor, earlier: Tensor | None, scale: Scale, overflow: Tensor | None
) -> Tensor:
    grad = grad.clone()
    kernels.unscale([grad], [grad], scale, overflow)
    if earlier is None:
        return grad
    return earlier + grad if grad.is_sparse else grad + earlier  # torch wants the dense one first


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
    return [None if (g := w.grad) is None else (g, version(g)) for w in weights]


def mark_changed_as_scaled(
    weights: Sequence[Tensor], before: Sequence[tuple[Tensor, int] | None]
) -> None:
    for old, new in zip(before, stamps(weights), strict=False):
        if new is not None and (old is None or old[0] is not new[0] or old[1] != new[1]):
            setattr(new[0], _SCALED_AT, new[1])


def is_left_from_scaled_pass(grad: Tensor) -> bool:
    """Whether a half gradient is just as a scaled pass left it."""
    return bool(getattr(grad, _SCALED_AT, None) == version(grad))
