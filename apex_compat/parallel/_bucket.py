"""One all-reduce of many gradients."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from apex_compat._torch_private import foreach_copy
from apex_compat.apex_C import unflatten

__all__ = ["Bucket", "Formula"]

# From this mean size on, a call for each CPU tensor costs less than a second pass over memory.
_LARGE = 16384


@dataclass(frozen=True)
class Formula:
    """``grad = after * (sum over ranks of before * grad)``, and where the result is kept."""

    before: float
    after: float
    in_fp32: bool
    #: Whether each ``.grad`` becomes a view of the flat result, instead of being copied from it.
    retain: bool


class Bucket:
    """Parameters of one dtype and device whose gradients travel in one message.

    The message is a copy, and ``.grad`` keeps its local value until `finish`. So autograd may go
    on accumulating while the message is under way, and an outdated result can be dropped.
    """

    def __init__(self, params: Sequence[torch.Tensor]) -> None:
        self.params = params
        self._flat = torch.empty(0)
        self._views: list[torch.Tensor] = []
        self._work: dist.Work | None = None

    @torch.no_grad()
    def start(self, formula: Formula, group: dist.ProcessGroup | None) -> None:
        """Send the gradients as they are now. One that is None counts as zero."""
        self._wait()  # A failed backward pass may have left an all-reduce running.
        self._allocate(formula)
        views, grads = [], []
        for param, view in zip(self.params, self._views, strict=True):
            grad = param.grad
            if grad is None:
                view.zero_()
            else:
                views.append(view)
                grads.append(grad.to_dense() if grad.is_sparse else grad)
        if views:
            foreach_copy(views, grads)
        if formula.before != 1:
            self._flat.mul_(formula.before)
        self._work = dist.all_reduce(self._flat, group=group, async_op=True)

    @torch.no_grad()
    def finish(self, formula: Formula, skipped: Container[int]) -> torch.Tensor:
        """Wait for the sum, make it the gradient of all but the ``skipped`` ids, and return it."""
        self._wait()
        flat, results, factor = self._flat, self._views, formula.after
        if formula.retain:
            flat, factor = flat.mul_(factor).to(self.params[0].dtype), 1
            results = unflatten(flat, self.params)
            self._views = []  # The caller owns this buffer from now on.
        grads, views = [], []
        for param, view in zip(self.params, results, strict=True):
            if id(param) in skipped:
                continue
            grad = param.grad
            if grad is not None and grad.is_sparse:
                param.grad = (view * factor).to(grad.dtype).to_sparse(grad.sparse_dim())
            elif formula.retain:
                param.grad = view
            else:
                if grad is None:
                    grad = param.grad = torch.empty_like(param)
                grads.append(grad)
                views.append(view)
        if grads:
            self._copy_scaled(grads, views, factor)
        return flat

    def _copy_scaled(
        self, grads: list[torch.Tensor], views: list[torch.Tensor], factor: float
    ) -> None:
        if self._flat.is_cpu and self._flat.numel() > _LARGE * len(grads):
            for grad, view in zip(grads, views, strict=True):
                torch.mul(view, factor, out=grad)
        else:
            self._flat.mul_(factor)
            foreach_copy(grads, views)

    def _allocate(self, formula: Formula) -> None:
        first = self.params[0]
        dtype = torch.promote_types(first.dtype, torch.float32) if formula.in_fp32 else first.dtype
        if not self._views or self._flat.dtype != dtype:
            size = sum(param.numel() for param in self.params)
            self._flat = torch.empty(size, dtype=dtype, device=first.device)
            self._views = unflatten(self._flat, self.params)

    def _wait(self) -> None:
        """With NCCL, only the current stream waits for the all-reduce, and not the host."""
        if self._work is not None:
            work, self._work = self._work, None
            work.wait()
