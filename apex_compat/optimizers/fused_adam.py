"""Adam and AdamW, in apex's last form and in its form of 2019."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import amp_C
from .._kernels import updates, vectors
from ._base import Closure, refuse_amsgrad
from ._batch import Batch
from ._capturable import CapturableOptimizer

__all__ = ["FusedAdam"]

_Init = TypeVar("_Init", bound=Callable[..., None])


def _accepting_betas_third(init: _Init) -> _Init:
    """The first FusedAdam took ``betas`` third, where a bool has stood ever since."""
    names = ("params", "lr", "betas", "eps", "weight_decay", "amsgrad", "eps_inside_sqrt")

    @functools.wraps(init)
    def translate(self: Any, *args: Any, **kwargs: Any) -> None:
        if 2 < len(args) <= len(names) and isinstance(args[2], (tuple, list)):
            kwargs = {"eps_inside_sqrt": False} | dict(zip(names, args, strict=False)) | kwargs
            args = ()
        init(self, *args, **kwargs)

    return cast(_Init, translate)


class FusedAdam(CapturableOptimizer):
    """AdamW, or Adam if ``adam_w_mode`` is False. The moments are fp32 for 16-bit parameters too.

    Args:
        capturable: keep ``lr`` and ``step`` on the device, for CUDA graphs and for a GradScaler
            that does not wait for the device.
        master_weights: update 16-bit parameters through fp32 copies. Needs ``capturable``.
        materialize_master_grads: as for `FusedSGD`.
        max_grad_norm: clip each group's gradients to this norm. 0 turns that off.
        eps_inside_sqrt: add ``eps`` before the square root.

    Giving either of the last two, or the extra arguments of `step`, selects the rule of 2019. It
    counts steps per parameter, and corrects the bias in the learning rate and not in the moments.
    """

    obeys_guard = True
    multi_tensor_adam = staticmethod(amp_C.multi_tensor_adam)
    _state_keys = ("exp_avg", "exp_avg_sq")
    _settings = ("adam_w_mode", "capturable", "master_weights", "eps_mode")
    #: The ``scale`` and ``grad_norms`` of the step under way.
    _scaling: tuple[Any, Any] = (None, None)

    @_accepting_betas_third
    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        materialize_master_grads: bool = True,
        max_grad_norm: float | None = None,
        eps_inside_sqrt: bool | None = None,
    ) -> None:
        refuse_amsgrad("FusedAdam", amsgrad)
        if master_weights and not capturable:
            raise RuntimeError("FusedAdam(master_weights=True) needs capturable=True as well.")
        self.adam_w_mode = int(adam_w_mode)
        self.set_grad_none = set_grad_none
        self.materialize_master_grads = materialize_master_grads
        self.capturable = capturable
        self.master_weights = master_weights
        self.eps_mode = 0 if eps_inside_sqrt else 1
        self._count = "device" if capturable else "group"
        self._copied_dtypes = (torch.float16, torch.bfloat16) if master_weights else ()
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)
        if max_grad_norm is not None or eps_inside_sqrt is not None:
            self._use_legacy_rule(max_grad_norm or 0.0)

    @property
    def param_groups_master(self) -> list[dict[str, list[Tensor | None]]]:
        """What is updated for each parameter with ``master_weights``, and None without."""

        def master(param: Tensor) -> Tensor | None:
            copy = self._copy_of(param)
            return param.detach() if copy is None and self.master_weights else copy

        return [{"params": list(map(master, group["params"]))} for group in self.param_groups]

    @property
    def takes_half_gradients(self) -> bool:
        """The rule of 2019 clips by the norm of a whole group, so it needs them unscaled."""
        return super().takes_half_gradients and self._count != "parameter"

    def step(  # type: ignore[override]
        self,
        closure: Closure = None,
        grads: Any = None,
        output_params: Any = None,
        scale: float | Tensor | None = None,
        grad_norms: Sequence[Any] | None = None,
        grad_scaler: Any = None,
    ) -> Any:
        """Update the parameters, and return what the closure returns.

        Args:
            grads: gradients to use in place of ``.grad``, as a list for each group.
            output_params: tensors that also receive the results, as a list for each group.
            scale: what the gradients were multiplied by.
            grad_norms: the norm of each group's scaled gradients. Computed if they are needed.
            grad_scaler: passed by torch's GradScaler.
        """
        if any(given is not None for given in (grads, output_params, scale, grad_norms)):
            self._use_legacy_rule()
        return self._scaled_step(closure, grads, output_params, scale, grad_norms, grad_scaler)

    def _scaled_step(
        self, closure: Closure, grads: Any, outputs: Any, scale: Any, norms: Any, scaler: Any = None
    ) -> Any:
        if norms is not None and len(norms) != len(self.param_groups):
            raise ValueError(
                f"grad_norms has {len(norms)} norms, for {len(self.param_groups)} parameter groups."
            )
        self._scaling = (scale, norms)
        try:
            return self._step(closure, scaler, grads=grads, outputs=outputs)
        finally:
            del self._scaling

    def _use_legacy_rule(self, max_grad_norm: float = 0.0) -> None:
        if self._count == "parameter":
            return
        if self.capturable:
            raise RuntimeError(
                "FusedAdam(capturable=True) does not take the arguments of 2019 (max_grad_norm, "
                "eps_inside_sqrt, grads, output_params, scale, grad_norms). Drop one or the other."
            )
        self._counts.settle()
        self._count = "parameter"
        self.defaults["max_grad_norm"] = max_grad_norm
        for group in self.param_groups:
            group.setdefault("max_grad_norm", max_grad_norm)
            self._place_count(group)

    def _new_state(self, param: Tensor) -> Tensor:
        return torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))

    def _prepare(self, batches: list[Batch]) -> None:
        if self._count != "parameter":
            return
        scale, norms = self._scaling
        for index, batch in enumerate(batches):
            factor = batch.grad_factor / (1.0 if scale is None else scale)
            limit = batch.group["max_grad_norm"]
            if limit > 0 and batch.grads:
                norm = None if norms is None else norms[index]
                if norm is None:
                    norm = vectors.squared_norms(batch.grads).sum().sqrt()
                excess = (norm * factor + 1e-6) / limit
                factor = factor / (
                    excess.clamp(min=1) if torch.is_tensor(excess) else max(excess, 1)
                )
            batch.grad_factor = factor

    def _update(self, batch: Batch) -> None:
        if self._count != "parameter":
            self._launch(batch, batch.group["step"])
            return
        rows_by_count = defaultdict(list)
        for row, state in enumerate(batch.states):
            rows_by_count[state["step"]].append(row)
        for count, rows in rows_by_count.items():
            self._launch(batch.rows(rows), count)

    def _launch(self, batch: Batch, count: int | Tensor) -> None:
        group = batch.group
        # As with torch's optimizers, a GradScaler leaves the gradients unscaled.
        by_scaler = self.amp_guard is None and isinstance(batch.grad_factor, Tensor)
        unscale_grads = self.capturable and by_scaler
        updates.ADAM.apply(
            batch.grads,
            batch.params,
            batch.state("exp_avg"),
            batch.state("exp_avg_sq"),
            batch.copies,
            batch.grads if unscale_grads else None,
            skip=batch.skip,
            grad_factor=batch.grad_factor,
            lr=group["lr"],
            **self._moments(group, count),
            **updates.weight_decay(group["weight_decay"], bool(self.adam_w_mode)),
            **updates.adam_form(group["eps"], self._count == "parameter", self.eps_mode == 0),
        )
