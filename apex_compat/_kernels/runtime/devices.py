"""Which backend serves which device."""

import torch

from .backend import Backend
from .settings import KernelError

#: The backend of each device that was asked for, or why it has none.
backends: dict[torch.device, Backend | KernelError] = {}


def backend_for(device: torch.device) -> Backend | KernelError:
    return KernelError("there are no native kernels yet")


def indexed(device: torch.device | str) -> torch.device:
    """The device as its tensors report it."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device
