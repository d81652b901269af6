"""Averaging gradients over the ranks, during backward or on request."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from apex_compat import _torch_support
from apex_compat.apex_C import flatten, unflatten
from apex_compat.parallel._flat import (
    apply_flat_dist_call,
    broadcast_parameters,
    flat_dist_call,
    require_process_group,
)
from apex_compat.parallel._hooks import GradientHooks

__all__ = [
    "DistributedDataParallel",
    "Reducer",
    "apply_flat_dist_call",
    "flat_dist_call",
    "flatten",
    "unflatten",
]

Device = int | str | torch.device


class DistributedDataParallel(nn.Module):
    """Averages the gradients of ``module`` over the default process group in every backward pass.

    Construction copies the parameters of rank 0 to every rank. Unlike torch's wrapper, this one
    never synchronises buffers and does not communicate in ``forward``. A parameter that no rank
    used keeps ``grad = None``. With ``f = gradient_predivide_factor``::

        grad = sum over ranks of (grad / f) * (f / world_size if gradient_average else 1)

    Args:
        message_size: Elements of one dtype that fill a bucket.
        delay_allreduce: Reduce everything when backward ends, with no overlap.
        shared_param: Must be None. Shared parameters need no option.
        allreduce_trigger_params: Parameters that close a bucket, in place of ``message_size``.
        retain_allreduce_buffers: Keep the flat results in ``allreduce_buffers``, with each
            ``.grad`` a view of one.
        allreduce_always_fp32: Scale and sum 16-bit gradients in fp32.
        num_allreduce_streams: The length of each list in ``allreduce_communicators``.
        allreduce_communicators: (process groups, streams). Buckets take turns on the groups, each
            of which has its own stream in torch.
        gradient_average_split_factor: Has no effect, as in apex.
        prof: Mark forward and the end of the reduction with NVTX ranges.
        device_ids, output_device: Checked against the GPU that holds the module. Inputs and
            outputs are not moved.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: None = None,
        allreduce_trigger_params: Iterable[torch.Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: tuple[Sequence[Any], Sequence[Any]] | None = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
        *,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
    ) -> None:
        super().__init__()
        if shared_param is not None:
            raise ValueError(
                f"shared_param={shared_param!r} is no longer an option, because shared parameters "
                "work without it. Remove it, or pass delay_allreduce=True instead."
            )
        if delay_allreduce and (allreduce_trigger_params is not None or num_allreduce_streams > 1):
            raise ValueError(
                "allreduce_trigger_params and num_allreduce_streams tune the overlap with "
                "backward, which delay_allreduce=True turns off. Pass one or the other."
            )
        if not 0 < gradient_predivide_factor < math.inf:
            raise ValueError(
                "gradient_predivide_factor must be positive and finite, got "
                f"{gradient_predivide_factor!r}. The default of 1.0 turns it off."
            )
        if gradient_average_split_factor is not None:
            warnings.warn(
                "gradient_average_split_factor has no effect. Use gradient_predivide_factor.",
                stacklevel=2,
            )
        _torch_support.updates.require()
        _torch_support.backward_callbacks.require()
        _check_communicators(allreduce_communicators, num_allreduce_streams)
        _check_devices(module, device_ids, output_device)
        require_process_group("DistributedDataParallel")
        broadcast_parameters(module)

        self.module = module
        self.world_size = float(dist.get_world_size())
        self.message_size = message_size
        self.delay_allreduce = delay_allreduce
        self.allreduce_trigger_params = (
            None if allreduce_trigger_params is None else list(allreduce_trigger_params)
        )
        self.retain_allreduce_buffers = retain_allreduce_buffers
        self.allreduce_always_fp32 = allreduce_always_fp32
        self.num_allreduce_streams = num_allreduce_streams
        self.allreduce_communicators = allreduce_communicators
        self.gradient_average = gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self.prof = prof
        self._disable_allreduce = False
        self._attach()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        with self._profiled("forward"):
            outputs = self.module(*inputs, **kwargs)
        self._hooks.watch_outputs(outputs)
        return outputs

    def disable_allreduce(self) -> None:
        """Let gradients accumulate locally until `enable_allreduce`."""
        self._disable_allreduce = True

    def enable_allreduce(self) -> None:
        """Make the next backward pass reduce all that ``.grad`` has accumulated."""
        self._disable_allreduce = False

    @property
    def require_backward_grad_sync(self) -> bool:
        """Whether backward reduces, under the name that torch's wrapper gives to this."""
        return not self._disable_allreduce

    def __getstate__(self) -> dict[str, Any]:
        # Hooks belong to these very tensors, and process groups to this process.
        state = super().__getstate__()
        return state | {"_hooks": None, "allreduce_communicators": None, "allreduce_buffers": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_ABSENT_FROM_OLD_PICKLES | state)
        self._attach()

    def _attach(self) -> None:
        self.allreduce_buffers: list[torch.Tensor] = []
        #: Whether the next backward pass plans the buckets anew.
        self.needs_refresh = True
        #: Whether a backward pass is being reduced.
        self.callback_queued = False
        self._hooks = GradientHooks(self)

    def _profiled(self, stage: str) -> contextlib.AbstractContextManager[object]:
        if self.prof and torch.cuda.is_available():
            return torch.cuda.nvtx.range(f"DistributedDataParallel.{stage}")
        return contextlib.nullcontext()


_ABSENT_FROM_OLD_PICKLES = {
    "_disable_allreduce": False,
    "allreduce_communicators": None,
    "allreduce_trigger_params": None,
    "prof": False,
}


def _check_communicators(
    communicators: tuple[Sequence[Any], Sequence[Any]] | None, streams: int
) -> None:
    if communicators is None:
        return
    lengths = [len(part) for part in communicators]
    if streams <= 1 or lengths != [streams, streams]:
        raise AssertionError(
            "allreduce_communicators must be (process groups, streams), each as long as "
            f"num_allreduce_streams, which must exceed 1. Got lengths {lengths} and {streams}."
        )


def _check_devices(
    module: nn.Module, device_ids: Sequence[Device] | None, output_device: Device | None
) -> None:
    named = list(device_ids or ())
    if len(named) > 1:
        raise ValueError(
            f"device_ids={device_ids!r} names several devices, but the module is not replicated "
            "within a process. Start one process for each GPU."
        )
    gpus = {param.device.index for param in module.parameters() if param.is_cuda}
    for device in [*named, output_device] if gpus else ():
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is not None and index not in gpus:
            raise ValueError(
                f"device_ids or output_device names GPU {index}, but the module is on GPU "
                f"{sorted(gpus)}. Move the module before wrapping it."
            )


class Reducer:
    """Averages over the ranks when `reduce` is called, and at no other time.

    Given a module, it copies the parameters of rank 0 to every rank and later averages their
    gradients. Given tensors, nested in any way, it averages those tensors themselves.
    """

    def __init__(self, module_or_grads_list: nn.Module | torch.Tensor | Iterable[Any]) -> None:
        self.module: nn.Module | None = None
        if isinstance(module_or_grads_list, nn.Module):
            require_process_group("Reducer")
            broadcast_parameters(module_or_grads_list)
            self.module = module_or_grads_list
        else:
            self.grads = list(_tensors_in(module_or_grads_list))

    def reduce(self) -> None:
        """Average in place. Every rank must have gradients for the same parameters."""
        if self.module is None:
            grads = self.grads
        else:
            grads = [param.grad for param in self.module.parameters() if param.grad is not None]
        flat_dist_call(grads, dist.all_reduce)


def _tensors_in(item: object) -> Iterator[torch.Tensor]:
    if isinstance(item, torch.Tensor):
        yield item
    elif isinstance(item, Iterable) and not isinstance(item, str):
        for child in item:
            yield from _tensors_in(child)
