"""What one call asks of a device: launches, waits of the host, and bytes moved."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from apex_compat._kernels import step
from apex_compat._kernels.lists import ListKernel
from tests import virtual_gpu

_LAUNCHES = ("cudaLaunchKernel", "cuLaunchKernel", "cudaMemset", "Memcpy DtoD")
_WAITS = ("cudaStreamSynchronize", "cudaEventSynchronize")


class Requests(NamedTuple):
    launches: int
    waits: int


def requests(function: Callable[[], object]) -> Requests:
    """The CUDA launches and host waits of one call. A real GPU's come from torch's profiler."""
    torch.cuda.synchronize()
    if virtual_gpu.ACTIVE:
        before = virtual_gpu.counts()
        function()
        return Requests(*virtual_gpu.counts().since(before)[:2])
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recording:
        function()
    names = [event.name for event in recording.events()]
    found = Requests(*(sum(n.startswith(kinds) for n in names) for kinds in (_LAUNCHES, _WAITS)))
    if not found.launches:
        raise SystemExit("torch's profiler saw no launch. It needs CUPTI.")
    return found


def bytes_moved(function: Callable[[], object]) -> int:
    """The sizes of the tensors that each op of a call reads and writes, our kernels among them."""
    counter, apply = _Traffic(), ListKernel.apply

    def counted(kernel: ListKernel, *columns: Any, **args: Any) -> Any:
        if kernel is not step.ADOPT_EDITS:  # it touches only the weights that were edited
            counter.add([list(columns[s] or ()) for s in kernel.rule.reads + kernel.rule.writes])
        return apply(kernel, *columns, **args)

    with counter, mock.patch.object(ListKernel, "apply", counted):
        function()
    return counter.total


class _Traffic(TorchDispatchMode):
    total = 0

    def add(self, values: Any) -> None:
        self.total += sum(t.nbytes for t in tree_leaves(values) if isinstance(t, torch.Tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name, schema = op.name().removeprefix("aten::").partition(".")[0], op._schema
        if op.is_view or "empty" in name or name == "_unsafe_view":
            return result
        written = [a.alias_info is not None and a.alias_info.is_write for a in schema.arguments]
        if name.startswith("_fused_"):  # their schemas declare a write to the gradients too
            written[1] = False
        self.add(args[1:] if name in ("copy_", "fill_", "zero_") else args)
        self.add([arg for arg, is_written in zip(args, written, strict=False) if is_written])
        self.add([] if any(written) else result)
        return result
