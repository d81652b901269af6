"""The arithmetic of one scaled backward pass: making room for it, then unscaling what it gave."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from operator import attrgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from apex_compat._kernels import step as kernels
from apex_compat._kernels.lists.memory import new_like
from apex_compat._torch_private import foreach_zero
from apex_compat._update.scale import Scale, is_same_scale

_grad, _is_sparse = attrgetter("grad"), attrgetter("is_sparse")


class ScaledGradients:
    """The gradients of some parameters while the model's ``.grad`` holds scaled values.

    Before the pass, call one of `set_earlier_aside`, `scale_earlier` and `keep_delayed`.

    Args:
        weights, masters: half weights, whose totals are kept by their masters.
        unmastered: parameters that keep their own totals.
    """

    def __init__(
        self, weights: list[Tensor], masters: list[Tensor], unmastered: list[Tensor], scale: Scale
    ) -> None:
        self.weights, self.masters, self.unmastered = weights, masters, unmastered
        self.scale = scale
        #: The totals of the unmastered parameters so far. Empty if none has one.
        self._earlier: list[Tensor | None] = []
        #: For `undo`: a tensor, its gradient, and that gradient's values if the pass changes them.
        self._backups: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def set_earlier_aside(self, copy: bool) -> None:
        """Clear the model's gradients, keeping the totals. ``copy`` them if DDP reuses them."""
        earlier = list(map(_grad, self.unmastered))
        if _any_present(earlier):
            self._earlier = [g.clone() if copy and g is not None else g for g in earlier]
            clear(self.unmastered)
        clear(self.weights)

    @torch.no_grad()
    def scale_earlier(self) -> None:
        """Scale the earlier totals and put them in the model, where DDP or FSDP needs them."""
        self._back_up(self.unmastered)
        grads = _local(grads_of(self.unmastered))
        kernels.multiply(grads, grads, self.scale)
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.grad = None
            if (total := master.grad) is not None:
                self._backups.append((master, total, None))
                scale = (
                    self.scale.to(total.device) if isinstance(self.scale, Tensor) else self.scale
                )
                weight.grad, master.grad = (total * scale).to(weight.dtype), None

    def keep_delayed(self, their_scale: Scale) -> None:
        """Keep the gradients of delayed passes for this one to add to, at this one's scale."""
        self._back_up(self.weights + self.unmastered)
        if not is_same_scale(their_scale, self.scale):
            grads = _local(grads_of(self.weights + self.unmastered))
            kernels.multiply(grads, grads, self.scale / their_scale)

    def forget_earlier(self) -> None:
        self._earlier, self._backups = [], []

    @torch.no_grad()
    def undo(self) -> None:
        """Go back to the gradients from before the pass."""
        kept = {id(param) for param, _, _ in self._backups}
        clear(param for param in self.weights + self.unmastered if id(param) not in kept)
        if self._earlier:
            _assign(self.unmastered, self._earlier)
        for param, grad, values in self._backups:
            if values is not None:
                grad.copy_(values)
            if param.grad is not grad:
                param.grad = grad

    @torch.no_grad()
    def delay(self) -> None:
        """Add the earlier totals to the model's scaled gradients, so that zeroing clears both."""
        pairs = zip(self.unmastered, self._earlier, strict=False)
        if present := [(param, total) for param, total in pairs if total is not None]:
            params, earlier = (list(column) for column in zip(*present, strict=True))
            new = list(map(_grad, params))
            _accumulate(params, earlier, new, 1.0 / self.scale, None, in_place=True)
        self.forget_earlier()

    def unscale(self, overflow: Tensor | None) -> None:
        """Add the new gradients to the totals, unscaled. The half weights keep theirs."""
        add_to_masters(self.weights, self.masters, self.scale, overflow)
        self._unscale_unmastered(overflow)

    def only_check(self, overflow: Tensor | None) -> bool:
        """`unscale`, but give the masters no gradients.

        Returns False and does nothing if a master has a gradient to add to or a half one is sparse.
        """
        grads = grads_of(self.weights)
        if not all_dense(grads) or any_gradient(self.masters):
            return False
        if overflow is not None:
            kernels.check_finite(grads, overflow)
        self._unscale_unmastered(overflow)
        return True

    def half_gradients(self) -> dict[int, Tensor]:
        """The weights' gradients, by the ``id`` of their masters."""
        pairs = zip(map(id, self.masters), map(_grad, self.weights), strict=True)
        return {key: grad for key, grad in pairs if grad is not None}

    def _unscale_unmastered(self, overflow: Tensor | None) -> None:
        grads = list(map(_grad, self.unmastered))
        if self._earlier:
            _assign(self.unmastered, self._earlier)
        # With masters, zero_grad keeps the fp32 gradients. Copy them, since those of a graphed
        # callable are static buffers, which its next backward pass overwrites.
        in_place = not self.masters
        _accumulate(self.unmastered, grads, self._earlier, self.scale, overflow, in_place)
        self.forget_earlier()

    def _back_up(self, params: list[Tensor]) -> None:
        self._backups += [(p, g, g.detach().clone()) for p in params if (g := p.grad) is not None]


def add_to_masters(
    weights: Sequence[Tensor], masters: Sequence[Tensor], scale: Scale, overflow: Tensor | None
) -> None:
    """Unscale the weights' gradients and add them to the masters'. The weights keep theirs."""
    grads, totals = list(map(_grad, weights)), list(map(_grad, masters))
    _accumulate(masters, grads, totals if _any_present(totals) else [], scale, overflow, False)


def all_dense(grads: Sequence[Tensor | None]) -> bool:
    """Whether the list is not empty, and holds only ordinary dense tensors."""
    return set(map(type, grads)) == {Tensor} and not any(map(_is_sparse, grads))


def check_finite(params: Sequence[Tensor], overflow: Tensor) -> None:
    kernels.check_finite(_local(grads_of(params)), overflow)


def _accumulate(
    params: Sequence[Tensor],
    grads: list[Any],
    totals: list[Any],
    scale: Scale,
    overflow: Tensor | None,
    in_place: bool,
) -> None:
    """``param.grad = grad / scale + total``, where each total is that ``.grad`` already.

    Args:
        totals: empty if no parameter has one.
        in_place: whether a gradient with no total is unscaled in place, and not into a copy.
    """
    if not params:
        return
    if all_dense(grads) and (not totals or all_dense(totals)):  # nearly always
        outs = totals or (grads if in_place else new_like(params))
        if not (totals or in_place):
            _assign(params, outs)
        kernels.unscale(grads, outs, scale, overflow, totals or None)
        return
    rows = []
    for param, grad, total in zip_longest(params, grads, totals):
        if grad is None:
            continue
        if grad.is_sparse or (total is not None and total.is_sparse):
            param.grad = _sparse_total(grad.to(param.dtype), total, scale, overflow)
            continue
        if total is None:
            param.grad = grad if in_place else torch.empty_like(param)
        rows.append((grad, param.grad, total))
    if rows:
        new, outs, earlier = map(_local, zip(*rows, strict=True))
        kernels.unscale(new, outs, scale, overflow, earlier)


@torch.no_grad()
def _sparse_total(
    grad: Tensor, earlier: Tensor | None, scale: Scale, overflow: Tensor | None
) -> Tensor:
    grad = grad.clone()
    kernels.unscale([grad], [grad], scale, overflow)
    if earlier is None:
        return grad
    return earlier + grad if grad.is_sparse else grad + earlier  # torch wants the dense one first


@torch.no_grad()
def _local(tensors: Iterable[Any]) -> list[Any]:
    """This rank's shard in the place of each DTensor."""
    return [t if type(t) is Tensor or not hasattr(t, "to_local") else t.to_local() for t in tensors]


def _assign(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


def _any_present(grads: Sequence[Tensor | None]) -> bool:
    return bool(set(map(type, grads)) - {NoneType})


def grads_of(params: Iterable[Tensor]) -> list[Tensor]:
    return [grad for grad in map(_grad, params) if grad is not None]


def any_gradient(params: Iterable[Tensor]) -> bool:
    return any(grad is not None for grad in map(_grad, params))


def all_zero(grads: Iterable[Tensor]) -> bool:
    """Whether every element is zero. This waits for the device."""
    return not any((g.coalesce().values() if g.is_sparse else g).any() for g in grads)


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
