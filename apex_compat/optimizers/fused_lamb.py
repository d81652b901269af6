"""LAMB."""

from collections.abc import Sequence
from typing import Any

from .. import amp_C
from ._base import Closure, refuse_amsgrad
from ._lamb import Lamb

__all__ = ["FusedLAMB"]


class FusedLAMB(Lamb):
    """Adam with each tensor's update scaled to the size of the tensor.

    As in apex, ``.grad`` holds the update after a step, and no longer the gradient.

    Args:
        adam_w_mode: add weight decay to the update, instead of to the gradient.
        grad_averaging: multiply the gradient by ``1 - beta1`` in the first moment.
        max_grad_norm: clip the gradients of all groups together to this norm. 0 turns that off.
        use_nvlamb: scale the updates of groups without weight decay too.
    """

    obeys_guard = True
    multi_tensor_lamb = staticmethod(amp_C.multi_tensor_lamb)
    multi_tensor_l2norm = staticmethod(amp_C.multi_tensor_l2norm)

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse_amsgrad("FusedLAMB", amsgrad)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging}
        super().__init__(params, defaults | {"max_grad_norm": max_grad_norm})
        self.adam_w_mode = int(adam_w_mode)
        self.set_grad_none = set_grad_none
        self.use_nvlamb = use_nvlamb

    def step(self, closure: Closure = None) -> Any:  # type: ignore[override]
        """Update the parameters, and return what the closure returns."""
        return self._step(closure)
