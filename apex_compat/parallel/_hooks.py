"""The link between autograd and a DistributedDataParallel wrapper."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from apex_compat._scope.nested import tensors_in
from apex_compat.parallel._backward_end import BackwardEnd
from apex_compat.parallel._bucket import Formula
from apex_compat.parallel._reduction import Reduction
from apex_compat.parallel._schedule import Schedule

__all__ = ["GradientHooks"]


class GradientHooks:
    """Runs one `Reduction` for each backward pass that reaches the wrapper's parameters.

    A reduction starts from the first gradient of a pass, and never from ``forward``. The options
    are read from the wrapper then too, because scripts change them as they go. The hooks are
    removed when the wrapper is dropped.
    """

    def __init__(self, wrapper: torch.nn.Module) -> None:
        self._wrapper: Any = weakref.proxy(wrapper)
        self._handles: dict[int, tuple[torch.Tensor, RemovableHandle]] = {}
        self._schedule = Schedule([])
        self._end: Callable[[], BackwardEnd | None] = lambda: None
        self._reduction: Reduction | None = None
        self._spans_devices = False
        # Autograd has a thread for each device, and a model may span several.
        self._lock = threading.Lock()
        weakref.finalize(wrapper, self._remove_hooks)
        self._hook_parameters()

    def _hook_parameters(self) -> list[torch.Tensor]:
        """Hook the parameters that are new, and return all that can have a gradient."""
        params: list[torch.Tensor] = []
        for param in self._wrapper.module.parameters():
            if id(param) not in self._handles:
                self._hook(param)
            if param.requires_grad or param.grad is not None:
                params.append(param)
        self._spans_devices = len({param.device for param in params}) > 1
        return params

    def _hook(self, param: torch.Tensor) -> None:
        if param.is_floating_point() or param.is_complex():
            # A frozen parameter refuses the hook, but keeps one for when it is unfrozen.
            trainable = param.requires_grad
            handle = param.requires_grad_(True).register_post_accumulate_grad_hook(self._arrive)
            self._handles[id(param)] = param.requires_grad_(trainable), handle

    def _remove_hooks(self) -> None:
        for _, handle in self._handles.values():
            handle.remove()

    def watch_outputs(self, outputs: Any) -> None:
        """Learn of a backward pass as it enters the module, if `BackwardEnd` needs that."""
        for output in tensors_in(outputs) if self._spans_devices else ():
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(self._enter)

    def _enter(self, _: object) -> None:
        with self._lock:
            self._watch()

    def _arrive(self, param: torch.Tensor) -> None:
        if self._wrapper._disable_allreduce:
            return
        with self._lock:
            self._watch()
            self._reduction = self._reduction or self._begin()
            self._reduction.arrive(param)

    def _watch(self) -> None:
        if (end := self._end()) is None:  # no pass is running, though the last may have failed
            end = BackwardEnd(self._finish)
            self._end, self._reduction = weakref.ref(end), None
        end.watch()

    def _begin(self) -> Reduction:
        wrapper = self._wrapper
        params = self._hook_parameters()
        outgrown = self._schedule.early and (wrapper.needs_refresh or wrapper.delay_allreduce)
        if outgrown or not self._schedule.fits(params):
            self._schedule = Schedule(params)
            wrapper.needs_refresh = True
        factor = wrapper.gradient_predivide_factor
        formula = Formula(
            before=1 / factor,
            after=factor / wrapper.world_size if wrapper.gradient_average else 1,
            in_fp32=wrapper.allreduce_always_fp32,
            retain=wrapper.retain_allreduce_buffers,
        )
        communicators = wrapper.allreduce_communicators
        wrapper.callback_queued = True
        return Reduction(self._schedule, formula, communicators[0] if communicators else [None])

    def _finish(self) -> None:
        wrapper, reduction = self._wrapper, self._reduction
        self._end, self._reduction = lambda: None, None
        if reduction is None:  # the pass reached no parameter
            return
        wrapper.callback_queued = False
        # Scripts expect one retained buffer for each dtype. Otherwise, several messages let
        # copying overlap with communication.
        message_size = math.inf if wrapper.retain_allreduce_buffers else wrapper.message_size
        with wrapper._profiled("allreduce"):
            buffers = reduction.finish(message_size)
        if wrapper.retain_allreduce_buffers:
            wrapper.allreduce_buffers = buffers
        if reduction.outdated:
            wrapper.needs_refresh = True
        elif wrapper.needs_refresh and not wrapper.delay_allreduce:
            triggers = wrapper.allreduce_trigger_params
            self._schedule.learn(reduction.arrivals, wrapper.message_size, triggers)
            wrapper.needs_refresh = False
