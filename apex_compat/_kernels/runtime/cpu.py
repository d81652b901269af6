"""The CPU backend: one shared library per family."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import torch

from . import cache, toolchain
from .backend import Backend
from .settings import KernelError
from .source import Entry, Family, Variant, instances, translation_unit


class CpuBackend(Backend):
    """Runs C++ that is compiled for ``instructions``: by default, the best that this CPU has."""

    target = "cpu"

    def __init__(self, instructions: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self._instructions = instructions or toolchain.instruction_set()
        self.name = f"compiled C++ ({self._instructions})"
        self._functions: dict[tuple[Entry, Variant], Any] = {}
        self._failures: dict[Family, KernelError] = {}

    def load(self, family: Family, entries: Sequence[Entry]) -> None:
        if family in self._failures:
            raise self._failures[family]
        if all(instance in self._functions for instance in instances(entries, "cpu")):
            return
        try:
            library = self._build(family)
        except KernelError as error:
            self._failures[family] = error
            raise
        for entry, variant in instances(family.entries, "cpu"):
            function = library[entry.symbol(variant)]
            function.argtypes = [ctypes.POINTER(entry.args), ctypes.c_int]
            function.restype = None
            self._functions[entry, variant] = function

    def _build(self, family: Family) -> ctypes.CDLL:
        source = translation_unit(family, family.entries, "cpu")
        command = [*toolchain.compiler(), *toolchain.flags(self._instructions)]
        try:
            return cache.library(family.name, source, command, family.include_folders)
        except OSError as error:
            raise KernelError(
                f"the kernels could not be built or loaded ({error})",
                "Set TMPDIR and APEX_COMPAT_CACHE to writable folders that allow programs to run.",
            ) from None

    def launch(
        self, entry: Entry, args: Any, variant: Variant = (), grid: int | Sequence[int] = 1
    ) -> None:
        self._functions[entry, variant](args, 1 if _forked else torch.get_num_threads())


#: In the child of a fork, OpenMP would wait for ever for the threads of its parent.
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
