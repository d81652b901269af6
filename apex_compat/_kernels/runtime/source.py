"""Where the C++ lives, and the entry points that are generated on top of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .structs import assertions

_PACKAGE = Path(__file__).resolve().parents[2]
#: Inside the package once installed, and beside it in a checkout.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_CPP_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}

#: Template arguments: dtypes, integers and booleans.
Variant = tuple[torch.dtype | int, ...]


@dataclass(frozen=True, eq=False)
class Entry:
    """A C++ function that Python can launch.

    On the CPU it is ``void function(const Args&, int threads)``, and on CUDA it is
    ``__device__ void function(const Args&)``.

    Attributes:
        function: its name in C++.
        args: its argument, from `struct`.
        variants: the template arguments to instantiate it with.
        threads: the size of a CUDA block.
        only: "cpu" or "cuda", if the other source does not have it.
    """

    function: str
    args: Any
    variants: Sequence[Variant] = ((),)
    threads: int = 256
    only: str | None = None

    def instance(self, variant: Variant) -> str:
        """The C++ name of one instantiation."""
        names = [_CPP_TYPES[v] if isinstance(v, torch.dtype) else str(v).lower() for v in variant]
        return f"{self.function}<{', '.join(names)}>" if names else self.function

    def symbol(self, variant: Variant) -> str:
        """The exported name of one instantiation, which is also what a profiler shows."""
        words = "".join(c if c.isalnum() else " " for c in self.instance(variant)).split()
        return "_".join(["apex_compat", *words])


@dataclass(eq=False)
class Family:
    """Kernels that share the sources ``cpu/NAME.cpp`` and ``cuda/NAME.cu`` under ``root``."""

    name: str
    root: Path = CSRC
    kernels: list[Any] = field(default_factory=list, repr=False)

    @property
    def include_folders(self) -> list[Path]:
        return list(dict.fromkeys([self.root, CSRC]))

    @property
    def entries(self) -> list[Entry]:
        return list(dict.fromkeys(entry for kernel in self.kernels for entry in kernel.entries))


def instances(entries: Iterable[Entry], target: str) -> list[tuple[Entry, Variant]]:
    """Every instantiation that the source for ``target`` has."""
    return [(e, variant) for e in entries if e.only in (None, target) for variant in e.variants]


def translation_unit(family: Family, entries: Iterable[Entry], target: str) -> str:
    """The family's source for "cpu" or "cuda", with checked structs and unmangled entry points."""
    source = f"cpu/{family.name}.cpp" if target == "cpu" else f"cuda/{family.name}.cu"
    lines = ['#include "common/entry.h"', f'#include "{source}"']
    for entry, variant in instances(dict.fromkeys(entries), target):
        lines += assertions(entry.args)
        lines.append(
            f"ENTRY({entry.symbol(variant)}, {entry.args.__name__}, {entry.threads}, "
            f"{entry.instance(variant)})"
        )
    return "\n".join(dict.fromkeys(lines)) + "\n"
