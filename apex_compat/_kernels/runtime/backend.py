"""What the CPU and CUDA runtimes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from .settings import KernelError
from .source import Entry, Family, Variant


class Backend(ABC):
    """Builds and launches native kernels for one device.

    Attributes:
        target: "cpu" or "cuda": which sources it builds.
        name: what reports call it.
        verdicts: for each kernel that was tried, None if it works, or else why it does not.
    """

    target: str
    name: str

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.verdicts: dict[object, KernelError | None] = {}

    @abstractmethod
    def load(self, family: Family, entries: Sequence[Entry]) -> None:
        """Make these entries ready to launch, or raise `KernelError`."""

    @abstractmethod
    def launch(
        self, entry: Entry, args: Any, variant: Variant = (), grid: int | Sequence[int] = 1
    ) -> None:
        """Run an entry on a packed struct. ``grid`` counts CUDA blocks, in up to 3 dimensions."""

    def capturing(self) -> bool:
        """Whether launches are being recorded into a graph, so that nothing can be checked."""
        return False
