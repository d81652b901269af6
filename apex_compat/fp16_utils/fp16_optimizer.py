"""Master weights and loss scaling around an optimizer, for a model that the user has cast."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from apex_compat._kernels import step as kernels
from apex_compat._policy import HALF_DTYPES
from apex_compat._update import gradients
from apex_compat._update.parameters import cast_state, flat_params
from apex_compat._update.scale import new_flag
from apex_compat._update.steps import MAX_CLOSURE_RETRIES
from apex_compat.amp._amp_state import _amp_state, maybe_print
from apex_compat.amp.scaler import LossScaler

__all__ = ["FP16_Optimizer"]


def _forwarded(name: str) -> Any:
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class FP16_Optimizer:
    """Wraps an optimizer. Call ``optimizer.backward(loss)`` in place of ``loss.backward()``.

    Args:
        init_optimizer: its half parameters are replaced by fp32 masters at once.
        static_loss_scale: the scale, unless it is dynamic.
        dynamic_loss_scale: whether the scale adapts, and steps that overflow are skipped.
        dynamic_loss_args: keyword arguments for `apex_compat.amp.scaler.LossScaler`.
        verbose: whether to print what was set up.
    """

    state = _forwarded("state")
    param_groups = _forwarded("param_groups")

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        if dynamic_loss_scale:
            self.loss_scaler = LossScaler("dynamic", **(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        self.optimizer = init_optimizer
        self.dynamic_loss_scale = bool(dynamic_loss_scale)
        self.verbose = verbose
        self.overflow = False
        self.first_closure_call_this_step = True
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp32_groups: list[list[Tensor]] = []
        for group in init_optimizer.param_groups:
            self._make_masters(group["params"])
        self.all_fp16_params = [p for group in self.fp16_groups for p in group]
        self.all_fp32_from_fp16_params = [p for group in self.fp32_from_fp16_groups for p in group]
        self.all_fp32_from_fp32_params = [p for group in self.fp32_from_fp32_groups for p in group]
        #: After an update: the scale still on the half gradients. The fp32 ones then have none.
        self._unscaled_from: float | None = None
        _amp_state.warn_if_bf16_ignored(type(self).__name__, self.all_fp16_params)
        self.maybe_print(
            f"FP16_Optimizer: {len(self.all_fp16_params)} half parameters now have fp32 masters, "
            f"and {len(self.all_fp32_from_fp32_params)} were fp32 already."
        )

    def _make_masters(self, slots: list[Tensor]) -> None:
        weights, masters, own = [], [], []
        for index, param in enumerate(slots):
            if param.requires_grad and param.dtype in HALF_DTYPES:
                master = slots[index] = param.detach().float().requires_grad_()
                if param in self.state:
                    self.state[master] = self.state.pop(param)
                    cast_state(self.state[master], torch.float32)
                weights.append(param)
                masters.append(master)
            elif param.requires_grad:
                own.append(param)
        self.fp16_groups.append(weights)
        self.fp32_from_fp16_groups.append(masters)
        self.fp32_from_fp32_groups.append(own)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.value

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler.value = value

    def maybe_print(self, msg: str) -> None:
        if self.verbose:
            print(msg)

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        """Clear the gradients of both the model and the masters."""
        params = flat_params(self.optimizer) + self.all_fp16_params
        (gradients.clear if set_grads_to_None else gradients.zero)(params)
        self._unscaled_from = None

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Add the scaled loss's gradients to the model's, and by default update the masters'."""
        scale = self._rescale_earlier()
        (loss.float() * scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Overwrite the master gradients with the model's, unscaled, and update the scale."""
        scaler, scale = self.loss_scaler, self.loss_scale
        params = self.all_fp32_from_fp16_params + self.all_fp32_from_fp32_params
        scaler.overflow = new_flag(params[0].device if params else "cpu")
        flag = scaler.overflow if scaler.dynamic else None
        gradients.clear(self.all_fp32_from_fp16_params)
        gradients.ScaledGradients(
            self.all_fp16_params,
            self.all_fp32_from_fp16_params,
            self.all_fp32_from_fp32_params,
            scale,
        ).unscale(flag)
        self._unscaled_from = scale
        self.overflow = scaler.update_scale()

    def _rescale_earlier(self) -> float:
        """Bring the gradients of an earlier update to the current scale, and return that."""
        scale, earlier = self.loss_scale, self._unscaled_from
        if earlier is not None:
            for params, factor in (
                (self.all_fp32_from_fp32_params, scale),
                (self.all_fp16_params, scale / earlier),
            ):
                grads = gradients.grads_of(params) if factor != 1 else []
                kernels.multiply(grads, grads, factor)
        self._unscaled_from = None
        return scale

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Any:
        """Clip, and return the norm before clipping, or -1 after an overflow."""
        if self.overflow:
            return -1
        return torch.nn.utils.clip_grad_norm_(flat_params(self.optimizer), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The master gradients by group, or None after an overflow."""
        if self.overflow:
            return None
        return [[param.grad for param in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the masters and copy them into the model, unless the gradients overflowed.

        A closure must call ``optimizer.backward``. It is run again until it does not overflow.
        """
        _amp_state.journal.host_step(self.loss_scale, self.overflow)
        if self.overflow:
            maybe_print(
                f"Gradient overflow.  Skipping step, reducing loss scale to {self.loss_scale}"
            )
            return None
        try:
            if closure is None:
                return self.optimizer.step()
            return self.optimizer.step(lambda: self._evaluate(closure))
        finally:
            self.first_closure_call_this_step = True
            self._master_params_to_model_params()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        if not self.first_closure_call_this_step:
            self._master_params_to_model_params()
        self.first_closure_call_this_step = False
        for _ in range(2 * MAX_CLOSURE_RETRIES):
            loss = closure()
            if not self.overflow:
                return loss
        raise FloatingPointError(
            f"The closure's gradients are not finite even at a loss scale of {self.loss_scale}. "
            f"Its loss is {loss}. Check the data, and that it calls optimizer.zero_grad()."
        )

    def _master_params_to_model_params(self) -> None:
        kernels.round_into(self.all_fp16_params, self.all_fp32_from_fp16_params)

    def state_dict(self) -> dict[str, Any]:
        """The scaler, the inner optimizer's state and the masters. Save the model separately."""
        return {
            "loss_scaler": self.loss_scaler,
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": self.first_closure_call_this_step,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if missing := [key for key in self.state_dict() if key not in state_dict]:
            raise KeyError(f"The state dict lacks {missing}. Pass an FP16_Optimizer's state dict.")
        saved = [master for group in state_dict["fp32_from_fp16"] for master in group]
        shapes = [[list(m.shape) for m in ms] for ms in (saved, self.all_fp32_from_fp16_params)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The saved masters have shapes {shapes[0]}, but these have {shapes[1]}. "
                "Build it over the same half parameters that it was saved with."
            )
        scaler = _as_amp_scaler(state_dict["loss_scaler"])
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.loss_scaler = scaler
        self.dynamic_loss_scale = state_dict["dynamic_loss_scale"]
        self.overflow = bool(state_dict["overflow"])
        self.first_closure_call_this_step = state_dict["first_closure_call_this_step"]
        with torch.no_grad():
            for master, values in zip(self.all_fp32_from_fp16_params, saved, strict=True):
                master.copy_(values)

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("An FP16_Optimizer cannot be pickled. Save its state_dict() instead.")


def _as_amp_scaler(saved: Any) -> LossScaler:
    """Checkpoints from before February 2019 hold one of the scalers in `loss_scaler`."""
    if isinstance(saved, LossScaler):
        return copy.copy(saved)
    if not hasattr(saved, "scale_window"):
        return LossScaler(saved.cur_scale)
    scaler = LossScaler(
        "dynamic", saved.cur_scale, saved.scale_factor, saved.scale_window, 1.0, float("inf")
    )
    scaler.unskipped = (saved.cur_iter - saved.last_overflow_iter - 1) % saved.scale_window
    return scaler
