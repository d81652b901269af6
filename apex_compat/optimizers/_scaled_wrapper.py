"""The loss scaling and master weights of the two fused FP16_Optimizer classes of 2019."""

import inspect
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._kernels import vectors
from ..amp._amp_state import _amp_state
from .fused_adam import FusedAdam

_ALWAYS_SAVED = ("dynamic_loss_scale", "cur_scale", "cur_iter")
_SAVED_IF_DYNAMIC = ("last_overflow_iter", "scale_factor", "scale_window")


class ScaledWrapper:
    """Wraps an optimizer whose ``step`` takes ``grads``, ``output_params`` and ``scale``."""

    #: The attribute, and the key of the state dict, that holds the masters.
    _masters_key: ClassVar[str]

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Any = None,
        verbose: bool = True,
    ) -> None:
        _check_arguments(init_optimizer, static_loss_scale, dynamic_loss_scale, dynamic_loss_args)
        if isinstance(init_optimizer, FusedAdam):
            init_optimizer._use_legacy_rule()
        self.optimizer = init_optimizer
        self.verbose = verbose
        self.dynamic_loss_scale = dynamic_loss_scale
        self.cur_scale: float = 2**16 if dynamic_loss_scale else static_loss_scale
        self.cur_iter = 0
        self.last_overflow_iter = -1
        self.scale_factor = 2
        self.scale_window = 1000
        self.fp16_groups = [list(group["params"]) for group in self.param_groups]
        self._make_masters()
        _amp_state.warn_if_bf16_ignored(
            type(self).__name__, [p for g in self.fp16_groups for p in g]
        )

    @property
    def state(self) -> Any:
        """The state of the wrapped optimizer."""
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups of the wrapped optimizer, which hold the masters."""
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    def zero_grad(self, set_grads_to_None: bool = True) -> None:
        """Drop the model's gradients, or fill them with zeros."""
        for params in self.fp16_groups:
            for param in params:
                if param.grad is not None:
                    param.grad = None if set_grads_to_None else param.grad.detach().zero_()

    def backward(self, loss: Tensor) -> None:
        """Backpropagate the scaled loss."""
        (loss.float() * self.cur_scale).backward()

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        """Update the masters and the model, unless a gradient is not finite.

        As in apex, the closure is not called.
        """
        grads = self._gradients()
        present = ([grad for grad in group if grad is not None] for group in grads)
        norms = [math.sqrt(vectors.squared_norms(group).sum()) for group in present]
        overflow = not all(map(math.isfinite, norms))
        if not overflow:
            self._update(grads=grads, scale=self.cur_scale, grad_norms=norms)
        self._update_scale(overflow)
        _amp_state.journal.host_step(self.cur_scale, overflow)

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, the masters and the state of the wrapped optimizer."""
        names = _saved_names(self.dynamic_loss_scale)
        saved = {name: getattr(self, name) for name in (*names, self._masters_key)}
        return saved | {"optimizer_state_dict": self.optimizer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this class or apex's saved. Load the model's own state dict as well."""
        names = _saved_names(state_dict.get("dynamic_loss_scale", False))
        if missing := {*names, self._masters_key, "optimizer_state_dict"} - set(state_dict):
            raise KeyError(
                f"The state dict lacks {sorted(missing)}. Load it into the FP16_Optimizer that "
                "saved it: optimizers, contrib.optimizers and fp16_utils each have their own."
            )
        masters = list(_leaves(getattr(self, self._masters_key)))
        saved = list(_leaves(state_dict[self._masters_key]))
        shapes = [[list(tensor.shape) for tensor in tensors] for tensors in (saved, masters)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"The loaded masters have shapes {shapes[0]}, and ours {shapes[1]}.")
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for name in names:
            setattr(self, name, state_dict[name])
        for master, value in zip(masters, saved, strict=True):
            master.detach().copy_(value.detach())

    def _update_scale(self, overflow: bool) -> None:
        healthy_steps = self.cur_iter - self.last_overflow_iter
        if overflow:
            if self.dynamic_loss_scale:
                self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
                self.last_overflow_iter = self.cur_iter
            if self.verbose:
                kind = "dynamic" if self.dynamic_loss_scale else "static"
                print(f"Grad overflow on iteration {self.cur_iter}")
                print(f"Using {kind} loss scale of {self.cur_scale}")
        elif self.dynamic_loss_scale and healthy_steps % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1

    def _make_masters(self) -> None:
        """Put fp32 masters in the place of each group's parameters."""
        raise NotImplementedError

    def _gradients(self) -> list[list[Any]]:
        """The scaled gradient for each master."""
        raise NotImplementedError

    def _update(self, **arguments: Any) -> None:
        """Step the wrapped optimizer with these arguments, and update the model."""
        raise NotImplementedError


def _check_arguments(optimizer: Any, scale: float, dynamic: bool, dynamic_args: Any) -> None:
    parameters = inspect.signature(optimizer.step).parameters.values()
    if not any(p.name == "output_params" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise TypeError(
            f"This FP16_Optimizer wraps FusedAdam or contrib's FusedSGD, not "
            f"{type(optimizer).__name__}. Use fp16_utils.FP16_Optimizer, which wraps any optimizer."
        )
    if dynamic and dynamic_args is not None:
        raise SystemError(
            f"dynamic_loss_args={dynamic_args!r} is not supported. Set the attributes cur_scale, "
            "scale_factor and scale_window instead."
        )
    if not dynamic and not 0 < scale < math.inf:
        raise ValueError(
            f"static_loss_scale is {scale}. Give a positive number, or dynamic_loss_scale=True."
        )


def _saved_names(dynamic: bool) -> tuple[str, ...]:
    return _ALWAYS_SAVED + (_SAVED_IF_DYNAMIC if dynamic else ())


def _leaves(groups: list[Any]) -> Iterator[Tensor]:
    for group in groups:
        yield from [group] if isinstance(group, Tensor) else group
