"""Under ``cudnn.benchmark``, each shape runs on our kernel or on torch's, whichever was faster.

The two round differently, and timing can pick another winner in the next run. So, as in cuDNN,
nothing is timed unless the script asks for it.
"""

import math
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..runtime import Kernel
from ..windows import must_repeat

#: Whether torch's kernel won, by kernel and by everything about its arguments but their values.
torch_won: dict[Hashable, bool] = {}
_MOST_SHAPES = 4096


def run_faster(kernel: Kernel, first: Tensor, *rest: Any) -> Any:
    """Run a kernel, or its definition in the dtype of ``first``, which is torch's own kernel."""
    device, args = first.device, (first, *rest)
    if not _has_rival(first) or isinstance(backend := kernel.choose(device), str):
        return kernel(device, *args)
    key = (kernel, device, *map(_signature, args))
    verdict = torch_won.get(key)
    if verdict is None and not backend.capturing():
        ours = _seconds(lambda: kernel.native(backend, *args), device)
        verdict = _seconds(lambda: kernel.definition(*args, first.dtype), device) < ours
        if len(torch_won) >= _MOST_SHAPES:
            torch_won.pop(next(iter(torch_won)), None)
        torch_won[key] = verdict
    if not verdict:
        return kernel(device, *args)
    kernel.count_fallback("torch's own kernel is faster for this shape")
    return kernel.definition(*args, first.dtype)


def _has_rival(tensor: Tensor) -> bool:
    asked = torch.backends.cudnn.benchmark and not must_repeat()
    return asked and _on_gpu(tensor) and tensor.numel() > 0


def _on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _signature(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    return argument


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    """The best of three, since the first call may plan or allocate. A call that fails loses."""
    best = math.inf
    for _ in range(3):
        start = _clock(device)
        try:
            call()
        except RuntimeError:  # no memory for a workspace, or no kernel for this dtype or size
            return math.inf
        best = min(best, _clock(device) - start)
    return best


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()
