"""An operation with a native form and a torch definition, and the choice between the two."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..._threads import isolated
from . import settings
from .backend import Backend
from .devices import backend_for, holds_no_data
from .settings import KernelError
from .source import Entry, Family
from .usage import TORCH, calls
from .verify import verify


class Kernel:
    """An operation that is built, and checked against its definition, when first used on a device.

    Args:
        family: the sources that hold its entries.
        name: what reports call it.
        entries: the C++ functions that ``native`` launches.
        native: called as ``native(backend, *args)``.
        definition: called as ``definition(*args)``, and written in plain torch.
        samples: gives small argument tuples on a device, the same ones each time, without using
            the global random generator. Together they should reach every entry and variant.
        workload: gives arguments of a realistic size, for timing. By default, the first sample.
    """

    def __init__(
        self,
        family: Family,
        name: str,
        *,
        entries: Sequence[Entry],
        native: Callable[..., Any],
        definition: Callable[..., Any],
        samples: Callable[[torch.device], Iterable[tuple[Any, ...]]],
        workload: Callable[[torch.device], tuple[Any, ...]] | None = None,
    ) -> None:
        self.family = family
        self.name = name
        self.entries = entries
        self.native = native
        self.definition = definition
        self.samples = samples
        self.workload = workload or (lambda device: next(iter(samples(device))))
        family.kernels.append(self)

    def __call__(self, device: torch.device, *args: Any) -> Any:
        backend = self.select(device)
        return self.definition(*args) if backend is None else self.native(backend, *args)

    def select(self, device: torch.device) -> Backend | None:
        """The backend for one call, or None if the definition must run. Counts the call."""
        choice = self.choose(device)
        if isinstance(choice, str):
            self.count_fallback(choice)
            return None
        calls[self.name, choice.name, None] += 1
        return choice

    def count_fallback(self, reason: str) -> None:
        """Record that a call takes the definition."""
        calls[self.name, TORCH, reason] += 1

    def choose(self, device: torch.device) -> Backend | str:
        """The backend that runs this kernel on a device, or the reason why none does."""
        mode = settings.mode()
        if mode == "torch":
            return "APEX_COMPAT_KERNELS is torch"
        backend = backend_for(device)
        if isinstance(backend, KernelError):
            return backend.cause if holds_no_data(device) else self._give_up(backend, device, mode)
        if self not in backend.verdicts and backend.capturing():
            return "first used during a graph capture, where it cannot be checked"
        error = self.verdict(backend)
        return backend if error is None else self._give_up(error, device, mode)

    def verdict(self, backend: Backend) -> KernelError | None:
        """Why this kernel does not work on a backend, or None. The first call builds and checks."""
        # No lock: threads that race here each reach the same verdict, and none can deadlock.
        if self not in backend.verdicts:
            backend.verdicts[self] = self._try(backend)
        return backend.verdicts[self]

    def _try(self, backend: Backend) -> KernelError | None:
        try:
            backend.load(self.family, self.entries)
            isolated(verify, self, backend)
        except KernelError as error:
            return KernelError(error.cause, error.fix)  # without the frames and their tensors
        return None

    def _give_up(self, error: KernelError, device: torch.device, mode: str) -> str:
        if mode == "strict":
            raise KernelError(
                f"APEX_COMPAT_KERNELS is strict, and {self.name} cannot run on {device}: "
                f"{error.cause}",
                error.fix,
            )
        settings.warn_once(
            device.type,
            f"using slower plain-torch code on {device}, because {error} "
            "APEX_COMPAT_KERNELS=torch silences this warning.",
        )
        return error.cause.partition("\n")[0]
