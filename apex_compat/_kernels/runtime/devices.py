"""Which backend serves which device."""

import sys

import torch

from .backend import Backend
from .cpu import CpuBackend
from .cuda import CudaBackend
from .driver import Driver
from .settings import KernelError

_NO_FIX = "Results are the same without them."

#: The backend of each device that was asked for, or why it has none.
backends: dict[torch.device, Backend | KernelError] = {}


def backend_for(device: torch.device) -> Backend | KernelError:
    """The backend of a device, named as its tensors name it, or why it has none."""
    try:
        return backends[device]
    except KeyError:
        pass
    try:
        return backends.setdefault(device, _create(device))
    except KernelError as error:
        return backends.setdefault(device, error.with_traceback(None))


def _create(device: torch.device) -> Backend:
    if sys.platform == "win32":
        raise KernelError("there are no native kernels for Windows", _NO_FIX)
    if device.type == "cpu":
        return CpuBackend()
    if device.type != "cuda":
        raise KernelError(f"there are no native kernels for {device.type} devices", _NO_FIX)
    if torch.version.hip:
        raise KernelError("there are no native kernels for ROCm", _NO_FIX)
    if not torch.cuda.is_available():
        raise KernelError("torch sees no CUDA device", "Check the driver with nvidia-smi.")
    return CudaBackend(device, device.index, Driver())


def holds_no_data(device: torch.device) -> bool:
    """Whether a device can only have meta or fake tensors, so that nothing is amiss without one."""
    return device.type == "meta" or (device.type == "cuda" and not torch.cuda.is_available())


def indexed(device: torch.device | str) -> torch.device:
    """The device as its tensors name it."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device
