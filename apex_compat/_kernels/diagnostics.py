"""Which backend is in use, and whether each kernel works on it."""

import importlib
import pkgutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from .runtime import Backend, Family, Kernel
from .runtime.devices import backend_for, indexed
from .runtime.settings import KernelError
from .runtime.usage import TORCH


@dataclass(frozen=True)
class KernelCheck:
    """The outcome of building one kernel and comparing it with its definition.

    Attributes:
        error: what went wrong, or None.
        fix: what the user can do about it, or None.
    """

    name: str
    backend: str
    error: str | None
    fix: str | None
    _runner: tuple[Kernel, Backend] | None = field(default=None, repr=False)

    def time(self) -> tuple[float, float]:
        """Seconds per call of the kernel and of its definition, on inputs of a realistic size."""
        if self._runner is None:
            raise RuntimeError(f"{self.name} cannot be timed, because {self.error}. {self.fix}")
        kernel, backend = self._runner
        native, plain = [], []
        args = kernel.workload(backend.device)
        for _ in range(4):
            start = _clock(backend.device)
            kernel.native(backend, *args)
            middle = _clock(backend.device)
            kernel.definition(*args)
            native.append(middle - start)
            plain.append(_clock(backend.device) - middle)
        return min(native), min(plain)


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def families() -> list[Family]:
    """The ``FAMILY`` of each module and package beside this one."""
    package = importlib.import_module(__package__)
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    return list(dict.fromkeys(module.FAMILY for module in modules if hasattr(module, "FAMILY")))


def self_check(device: torch.device | str) -> Iterator[KernelCheck]:
    """Build and check every kernel on a device, whatever APEX_COMPAT_KERNELS says."""
    backend = backend_for(indexed(device))
    for family in families():
        for kernel in family.kernels:
            if isinstance(backend, KernelError):
                yield KernelCheck(kernel.name, TORCH, backend.cause, backend.fix)
            elif error := kernel.verdict(backend):
                yield KernelCheck(kernel.name, backend.name, error.cause, error.fix)
            else:
                yield KernelCheck(kernel.name, backend.name, None, None, (kernel, backend))


def backend_name(device: torch.device | str) -> str:
    """What runs the kernels of a training step on a device. Builds them to find out."""
    from .step import UNSCALE

    choice = UNSCALE.choose(indexed(device))
    return f"plain torch ({choice})" if isinstance(choice, str) else choice.name
