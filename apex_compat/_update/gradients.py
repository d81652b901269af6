"""One scaled backward pass: setting earlier gradients aside, then unscaling and adding the new."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from operator import attrgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from apex_compat._kernels import step as kernels
from apex_compat._torch_private import foreach_zero, version
from apex_compat._update import buffers

Scale = float | Tensor
Allocate = Callable[[Sequence[Tensor]], list[Tensor]]

_grad, _is_sparse = attrgetter("grad"), attrgetter("is_sparse")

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
        allocate: Allocate = buffers.allocate,
    ) -> None:
        self._allocate = allocate
        self.weights, self.masters, self.own, self.scale = weights, masters, own, scale
        self._earlier: list[Tensor | None] = []  # empty if no own parameter had a gradient

    def set_earlier_aside(self, copy: bool) -> None:
        """Clear the model's gradients. ``copy`` is for memory that DDP is about to write to."""
        earlier = list(map(_grad, self.own))
        if _any_present(earlier):
            self._earlier = [g.clone() if copy and g is not None else g for g in earlier]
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

    def forget_earlier(self) -> None:
        self._earlier = []

    def discard(self) -> None:
        """Go back to the gradients that were set aside."""
        clear(self.weights)
        _assign(self.own, self._earlier or [None] * len(self.own))

    def unscale(self, overflow: Tensor | None) -> None:
        """Leave the unscaled totals with the masters and the own parameters."""
        if self.masters:
            add_to_masters(self.weights, self.masters, self.scale, overflow, self._allocate)
        self.unscale_own(overflow)

    def unscale_own(self, overflow: Tensor | None) -> None:
        grads = list(map(_grad, self.own))
        if self._earlier:
            _assign(self.own, self._earlier)
        _accumulate(self.own, grads, self._earlier, self.scale, overflow, None)


def add_to_masters(
    weights: Sequence[Tensor],
    masters: Sequence[Tensor],
    scale: Scale,
    overflow: Tensor | None,
    allocate: Allocate,
) -> None:
    """Add the weights' gradients, unscaled, to their masters'. The former stay as they are."""
    grads, totals = list(map(_grad, weights)), list(map(_grad, masters))
    mark_as_scaled(grads)
    _accumulate(masters, grads, totals if _any_present(totals) else [], scale, overflow, allocate)


def unscale_into(masters: Sequence[Tensor], grads: list[Tensor], scale: Scale) -> None:
    """Give masters that have no gradient these ones, unscaled."""
    _accumulate(masters, grads, [], scale, None, buffers.allocate)


def all_plain(grads: Sequence[Tensor | None]) -> bool:
    """Whether there are any, and each is an ordinary dense tensor."""
    return set(map(type, grads)) == {Tensor} and not any(map(_is_sparse, grads))


def _accumulate(
    params: Sequence[Tensor],
    grads: list[Any],
    totals: list[Any],
    scale: Scale,
    overflow: Tensor | None,
    allocate: Allocate | None,
) -> None:
    """Unscale each gradient and add it to its parameter's total so far, which is its ``.grad``.

    Args:
        totals: empty if no parameter has one, which is the usual case.
        allocate: memory for a first total. None makes the gradient itself that total.
    """
    if not params:
        return
    if not totals and all_plain(grads):
        outs = grads
        if allocate is not None:
            _assign(params, outs := allocate(params))
        kernels.unscale(grads, outs, scale, overflow)
        return
    rows = []
    for param, grad, total in zip_longest(params, grads, totals):
        if grad is None:
            continue
        if grad.is_sparse or (total is not None and total.is_sparse):
            param.grad = _sparse_total(grad.to(param.dtype), total, scale, overflow)
        else:
            rows.append((param, grad, total))
    first = [(param, grad) for param, grad, total in rows if total is None]
    owners = [param for param, _ in first]
    _assign(owners, [grad for _, grad in first] if allocate is None else allocate(owners))
    if rows:
        params, new, earlier = zip(*rows, strict=True)
        kernels.unscale(new, list(map(_grad, params)), scale, overflow, earlier)


def _assign(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


def _any_present(grads: Sequence[Tensor | None]) -> bool:
    return bool(set(map(type, grads)) - {NoneType})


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
    return [grad for grad in map(_grad, params) if grad is not None]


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
        foreach_zero(dense)


def mark_as_scaled(grads: Iterable[Tensor | None]) -> None:
    for grad in grads:
        if grad is not None:
            setattr(grad, _SCALED_AT, version(grad))


def stamps(weights: Iterable[Tensor]) -> list[tuple[Tensor, int] | None]:
    """Each weight's gradient and its version, for `mark_changed_as_scaled`."""
    return [None if (g := w.grad) is None else (g, version(g)) for w in weights]


def mark_changed_as_scaled(
    weights: Sequence[Tensor], before: Sequence[tuple[Tensor, int] | None]
) -> None:
    for old, new in zip(before, stamps(weights), strict=False):
        if new is not None and (old is None or old[0] is not new[0] or old[1] != new[1]):
            setattr(new[0], _SCALED_AT, new[1])


def was_ever_scaled(grad: Tensor) -> bool:
    return hasattr(grad, _SCALED_AT)


def is_left_from_scaled_pass(grad: Tensor) -> bool:
    """Whether a half gradient is just as a scaled pass left it."""
    return bool(getattr(grad, _SCALED_AT, None) == version(grad))
