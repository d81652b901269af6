"""FusedSGD for FP16_Optimizer."""

from typing import Any

from ...optimizers import fused_sgd
from ...optimizers._base import Closure

__all__ = ["FusedSGD"]


class FusedSGD(fused_sgd.FusedSGD):
    """`apex_compat.optimizers.FusedSGD` with the ``step`` that `FP16_Optimizer` calls."""

    def step(  # type: ignore[override]
        self,
        closure: Closure = None,
        grads: Any = None,
        output_params: Any = None,
        scale: Any = 1.0,
        grad_norms: Any = None,
    ) -> Any:
        """Update the parameters with ``grads / scale``, and round them into ``output_params``.

        SGD does not clip, so it has no use for ``grad_norms``.
        """
        if grads is None or output_params is None:
            raise RuntimeError(
                "contrib's FusedSGD needs grads and output_params, which FP16_Optimizer passes. "
                "On its own or with amp, use apex_compat.optimizers.FusedSGD."
            )
        self.most_recent_scale = scale
        return self._step(closure, grads=grads, outputs=output_params)
