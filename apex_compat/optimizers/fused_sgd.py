"""Stochastic gradient descent with momentum."""

from typing import Any

from torch.optim.optimizer import required

from .. import amp_C
from .._kernels import updates
from ._base import Closure, FusedOptimizer
from ._batch import Batch

__all__ = ["FusedSGD"]


class FusedSGD(FusedOptimizer):
    """``torch.optim.SGD`` in one pass over memory.

    Args:
        wd_after_momentum: keep weight decay out of the momentum.
        materialize_master_grads: with False, amp gives the masters no ``.grad`` unless
            ``amp.master_params`` is called, and the step reads the half gradients.
        set_grad_none: whether `zero_grad` drops the gradients, instead of filling them with zeros.
    """

    obeys_guard = True
    multi_tensor_sgd = staticmethod(amp_C.multi_tensor_sgd)
    _state_keys = ("momentum_buffer",)
    _settings = (
        "wd_after_momentum",
        "most_recent_scale",
        "scale_set_by_backward",
    )
    _count = None

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if value is not required and value < 0:
                raise ValueError(f"Invalid {name}: {value}. It must not be negative.")
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                "Nesterov momentum requires a momentum and zero dampening, but got "
                f"momentum={momentum} and dampening={dampening}."
            )
        super().__init__(params, defaults | {"dampening": dampening, "nesterov": nesterov})
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        self.set_grad_none = set_grad_none
        #: The next step divides the gradients by this.
        self.most_recent_scale: Any = 1.0
        self.scale_set_by_backward = False

    def step(self, closure: Closure = None) -> Any:  # type: ignore[override]
        """Update the parameters, and return what the closure returns."""
        return self._step(closure)

    def _prepare(self, batches: list[Batch]) -> None:
        for batch in batches:
            batch.grad_factor = batch.grad_factor / self.most_recent_scale
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False

    def _update(self, batch: Batch) -> None:
        if not batch.fresh:
            self._launch(batch, first_use=False)
            return
        others = sorted(set(range(len(batch.params))) - set(batch.fresh))
        self._launch(batch.rows(batch.fresh), first_use=True)
        self._launch(batch.rows(others), first_use=False)

    def _launch(self, batch: Batch, first_use: bool) -> None:
        group = batch.group
        updates.SGD.apply(
            batch.grads,
            batch.params,
            batch.state("momentum_buffer") if group["momentum"] != 0 else None,
            batch.copies,
            skip=batch.skip,
            grad_factor=batch.grad_factor,
            lr=group["lr"],
            momentum=group["momentum"],
            gain=1.0 - group["dampening"],
            # Without dampening a zeroed buffer needs no special case, so a graph can replay it.
            first_use=first_use and group["dampening"] != 0,
            nesterov=group["nesterov"],
            **updates.weight_decay(group["weight_decay"], self.wd_after_momentum),
        )
