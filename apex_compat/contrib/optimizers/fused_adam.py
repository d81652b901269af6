"""FusedAdam with the arguments of 2019."""

from collections.abc import Sequence
from typing import Any

from ...optimizers import fused_adam
from ...optimizers._base import Closure

__all__ = ["FusedAdam"]


class FusedAdam(fused_adam.FusedAdam):
    """`apex_compat.optimizers.FusedAdam` with the rule and the argument order of 2019.

    ``use_mt`` changed only apex's speed. ``amp_scale_adjustment`` corrected a scale that the amp of
    mid-2019 passed to ``step``; this amp passes none. Neither changes anything here.
    """

    obeys_guard = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        super().__init__(
            params,
            lr,
            bias_correction,
            betas,
            eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            max_grad_norm=max_grad_norm,
            eps_inside_sqrt=bool(eps_inside_sqrt),
        )

    def step(  # type: ignore[override]
        self,
        closure: Closure = None,
        grads: Any = None,
        output_params: Any = None,
        scale: Any = 1.0,
        grad_norms: Sequence[Any] | None = None,
    ) -> Any:
        """Update the parameters, and return what the closure returns."""
        return self._scaled_step(closure, grads, output_params, scale, grad_norms)
