"""What the two LAMB optimizers share."""

import math

from torch import Tensor

from .._kernels import layerwise, updates, vectors
from ._base import FusedOptimizer
from ._batch import Batch


class Lamb(FusedOptimizer):
    """Clips by the norm of all gradients, then scales each tensor's update by a trust ratio."""

    _state_keys = ("exp_avg", "exp_avg_sq")
    _settings = ("adam_w_mode", "use_nvlamb")
    adam_w_mode: int
    use_nvlamb: bool

    def _prepare(self, batches: list[Batch]) -> None:
        if 0 < (self.defaults["max_grad_norm"] or 0) < math.inf:
            self._clip(batches)

    def _clip(self, batches: list[Batch]) -> Tensor:
        """Fold clipping into each batch's factor, and return the norm of the unscaled gradients."""
        factor = batches[0].grad_factor
        grads = [grad for batch in batches for grad in batch.grads]
        norm = vectors.squared_norms(grads, factor).sum().sqrt()
        factor = factor * layerwise.clip_factor(norm, self.defaults["max_grad_norm"] or 0.0)
        for batch in batches:
            batch.grad_factor = factor
        return norm

    def _update(self, batch: Batch) -> None:
        group = batch.group
        layerwise.lamb(
            [batch.grads, batch.params, batch.state("exp_avg"), batch.state("exp_avg_sq")],
            batch.copies,
            lr=group["lr"],
            trust=self.use_nvlamb or group["weight_decay"] != 0,
            skip=batch.skip,
            grad_factor=batch.grad_factor,
            eps=group["eps"],
            **self._moments(group),
            **updates.weight_decay(group["weight_decay"], bool(self.adam_w_mode)),
        )
