"""What the fused optimizers share: everything but their update rules."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import repeat
from types import NoneType
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import _torch_support
from .._kernels.updates import Step, moments
from .._torch_private import ask_grad_scaler
from .._update.guard import GuardedOptimizer
from .._update.readback import Readback, capturing
from ._batch import Batch, gather, gather_with
from ._counts import StepCounts

Closure = Callable[[], Any] | None


class FusedOptimizer(GuardedOptimizer):
    """A step that gathers each group's tensors, prepares their state and calls `_update`."""

    #: The tensors, shaped like the parameter, in each parameter's state.
    _state_keys: ClassVar[tuple[str, ...]]
    #: The instance attributes that a pickle or a deep copy must keep.
    _settings: ClassVar[tuple[str, ...]] = ()
    #: Where the step count is: "group" or "parameter" as an int, "device" as a tensor, or None.
    _count: str | None = "group"
    set_grad_none = True

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._counts = StepCounts()
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        self._counts.settle()
        names = ("set_grad_none", "materialize_master_grads", "_count", *self._settings)
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._counts = StepCounts()

    @functools.cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        """The flag that subclasses such as fairseq's pass to the ``multi_tensor_*`` attributes."""
        device = next((p.device for group in self.param_groups for p in group["params"]), None)
        return torch.zeros(1, dtype=torch.int32, device=device)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Set the gradients to None, or fill them with zeros. The default is ``set_grad_none``."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The state in apex's layout, with step counts that leave out every skipped step."""
        self._counts.settle()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this class, apex or the matching torch optimizer saved."""
        # torch would round these to the dtype of the parameter, and share memory with the source.
        restored = self._saved_tensors(state_dict)
        self._counts.settle()
        defaults = dict(self.defaults)  # to which torch adds a key of its own optimizers
        # From 2.16 on, torch warns if it has to do that rounding itself.
        states = {index: copy.copy(entry) for index, entry in state_dict["state"].items()}
        for index, param, key, tensor in restored:
            states[index][key] = tensor.to(param.dtype)
        super().load_state_dict({**state_dict, "state": states})
        for _, param, key, tensor in restored:
            self.state[param][key] = tensor
        for group in self.param_groups:
            for key, value in defaults.items():
                group.setdefault(key, value)
            self._place_count(group)

    def _saved_tensors(self, state_dict: dict[str, Any]) -> list[tuple[Any, Tensor, str, Tensor]]:
        saved_groups = state_dict["param_groups"]
        sizes = [[len(g["params"]) for g in groups] for groups in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The loaded state dict has parameter groups of sizes {sizes[0]}, and the "
                f"optimizer of sizes {sizes[1]}. Build it as it was built when it was saved."
            )
        restored = []
        for saved_group, group in zip(saved_groups, self.param_groups, strict=True):
            for index, param in zip(saved_group["params"], group["params"], strict=True):
                for key in self._state_keys:
                    if (saved := state_dict["state"].get(index, {}).get(key)) is None:
                        continue
                    if saved.shape != param.shape:
                        raise ValueError(
                            f"The loaded {key} of parameter {index} has shape {list(saved.shape)}, "
                            f"and the parameter {list(param.shape)}. It is another model's state."
                        )
                    tensor = self._new_state(param).copy_(saved.detach())
                    restored.append((index, param, key, tensor))
        return restored

    def _place_count(self, group: dict[str, Any]) -> None:
        """Move a group's step count to where this optimizer keeps it."""
        if self._count is None:
            return
        states = [self.state[param] for param in group["params"] if param in self.state]
        own = [int(state["step"]) for state in states if "step" in state]
        count = int(group.pop("step")) if "step" in group else max(own, default=None)
        for state in states:
            if self._count == "parameter":
                state["step"] = int(state.get("step", count or 0))
            else:
                state.pop("step", None)
        if count is not None and self._count != "parameter":
            group["step"] = self._device_count(group, count) if self._count == "device" else count

    @staticmethod
    def _device_count(group: dict[str, Any], count: int) -> Tensor:
        device = group["params"][0].device if group["params"] else None
        return torch.full((1,), count, dtype=torch.int32, device=device)

    def _new_state(self, param: Tensor) -> Tensor:
        return torch.zeros_like(param, requires_grad=False)

    def _step(self, closure: Closure, grad_scaler: Any = None, **given: Any) -> Any:
        """One step. ``given`` holds the ``grads`` and ``outputs`` of the 2019 forms."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        guard = self.amp_guard
        if guard is not None and guard.half_gradients:
            batches = gather_with(self.param_groups, guard.half_gradients)
        else:
            batches = gather(self.param_groups, **given)
        with torch.no_grad():
            self._take_guard(batches, grad_scaler)
            self._prepare(batches)
            if self._create_state(batches):
                self._advance_counts(batches)
                if guard is not None and guard.half_gradients:
                    batches = _split_off_half_gradients(batches, guard.scale)
                self._update_all([batch for batch in batches if batch.params])
        return loss

    def _take_guard(self, batches: list[Batch], grad_scaler: Any) -> None:
        """Note in each batch what amp or a GradScaler knows about this step."""
        guard = self.amp_guard
        skip = None if guard is None else guard.skip
        if grad_scaler is not None and grad_scaler.is_enabled():
            _torch_support.grad_scaler.require()
            scale, counts = ask_grad_scaler(grad_scaler, self)
        else:
            scale, found = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            counts = [] if found is None else [found]
        for count in counts:
            skip = either(skip, count != 0)
        factor = 1.0 if scale is None else scale.double().reciprocal().float()
        for batch in batches:
            batch.skip, batch.grad_factor = skip, factor
            if guard is not None and guard.model_weights and batch.copies is None:
                batch.copies = list(map(guard.model_weights.get, map(id, batch.owners)))

    def _prepare(self, batches: list[Batch]) -> None:
        """Adjust the batches before anything is changed."""

    def _create_state(self, batches: list[Batch]) -> bool:
        """Give each batch its states. False if there is no need, because the step is skipped."""
        # By id, because the hash of a tensor is a Python function.
        known = dict(zip(map(id, self.state), self.state.values(), strict=True)).get
        key = self._state_keys[-1]
        for batch in batches:
            batch.states = list(map(known, map(id, batch.owners), repeat(_NO_STATE)))
            batch.fresh = [row for row, state in enumerate(batch.states) if state.get(key) is None]
        if not any(batch.fresh for batch in batches):
            return True
        # A skipped step must leave no state behind, for the first use of some is special. So the
        # few steps that create state wait for their flag, unless the device does the counting.
        skip = batches[0].skip
        may_wait = skip is not None and self._count != "device" and not capturing(skip.device)
        if skip is not None and may_wait and Readback(skip).values()[0]:
            return False
        for batch in batches:
            for row in batch.fresh:
                owner = batch.owners[row]
                state = batch.states[row] = self.state[owner]
                state.update({key: self._new_state(owner) for key in self._state_keys})
        return True

    def _advance_counts(self, batches: list[Batch]) -> None:
        if self._count is None:
            return
        skip = batches[0].skip
        groups = [batch.group for batch in batches if batch.group["params"]]
        if self._count == "device":
            for group in groups:
                if not isinstance(group.get("step"), Tensor):
                    group["step"] = self._device_count(group, group.get("step", 0))
                group["step"] += 1 if skip is None else (skip == 0).to(group["step"].device)
            return
        if groups and capturing(groups[0]["params"][0].device):
            if any(group["bias_correction"] for group in groups):
                raise RuntimeError(
                    f"A CUDA graph would freeze the step count of this {type(self).__name__}. Use "
                    "FusedAdam(capturable=True) or FusedMixedPrecisionLamb, or step outside it."
                )
            skip = None
        states = (state for batch in batches for state in batch.states)
        self._counts.advance(groups if self._count == "group" else list(states), skip)

    def _moments(self, group: dict[str, Any], count: Any = None) -> dict[str, Any]:
        """The kernel arguments for a group's moving averages at this step."""
        count = group["step"] if count is None else count
        step = Step.of(count) if self._count == "device" else Step(int(count), self._counts.offset)
        averaging = group["grad_averaging"] if "grad_averaging" in self.defaults else True
        return moments(group["betas"], step, group["bias_correction"], averaging)

    def _update_all(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._update(batch)

    def _update(self, batch: Batch) -> None:
        raise NotImplementedError


_NO_STATE: dict[str, Any] = {}


def _split_off_half_gradients(batches: list[Batch], scale: float | Tensor) -> list[Batch]:
    """Masters have half gradients that are still scaled. Other parameters' are unscaled already."""
    factor = scale.reciprocal() if isinstance(scale, Tensor) else 1.0 / scale
    split = []
    for batch in batches:
        assert batch.copies is not None
        if NoneType in set(map(type, batch.copies)):
            own = [row for row, copy in enumerate(batch.copies) if copy is None]
            split.append(replace(batch.rows(own)))  # a copy even if that is every row
            batch = batch.rows([row for row, copy in enumerate(batch.copies) if copy is not None])
        plain = isinstance(batch.grad_factor, float) and batch.grad_factor == 1
        batch.grad_factor = factor if plain else factor * batch.grad_factor
        split.append(batch)
    return split


def either(flag: Tensor | None, condition: Tensor) -> Tensor:
    """A new flag that is set if this one is, or if a condition holds."""
    other = condition.reshape(1).int()
    return other if flag is None else flag | other.to(flag.device)


def refuse_amsgrad(name: str, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(
            f"{name} does not support the AMSGrad variant. Use torch.optim.AdamW(amsgrad=True)."
        )
