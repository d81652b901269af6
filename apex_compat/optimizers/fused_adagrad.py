"""Adagrad."""

from typing import Any

from .. import amp_C
from .._kernels import updates
from ._base import Closure, FusedOptimizer
from ._batch import Batch

__all__ = ["FusedAdagrad"]


class FusedAdagrad(FusedOptimizer):
    """``torch.optim.Adagrad`` without ``lr_decay``. ``adagrad_w_mode`` decouples weight decay.

    ``materialize_master_grads`` is as for `FusedSGD`.
    """

    obeys_guard = True
    multi_tensor_adagrad = staticmethod(amp_C.multi_tensor_adagrad)
    _state_keys = ("sum",)
    _settings = ("adagrad_w_mode",)
    _count = None

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        *,
        materialize_master_grads: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self.adagrad_w_mode = int(adagrad_w_mode)
        self.set_grad_none = set_grad_none
        self.materialize_master_grads = materialize_master_grads

    def step(self, closure: Closure = None) -> Any:  # type: ignore[override]
        """Update the parameters, and return what the closure returns."""
        return self._step(closure)

    def _update(self, batch: Batch) -> None:
        group = batch.group
        updates.ADAGRAD.apply(
            batch.grads,
            batch.params,
            batch.state("sum"),
            batch.copies,
            skip=batch.skip,
            grad_factor=batch.grad_factor,
            lr=group["lr"],
            eps=group["eps"],
            **updates.weight_decay(group["weight_decay"], bool(self.adagrad_w_mode)),
        )
