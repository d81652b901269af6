"""What has been learned about the wrapped modules of this process. It holds no tensor."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from apex_compat._forward.state import CastState
    from apex_compat._forward.statistics import StatisticsGuard
    from apex_compat._forward.wrapper import CastForward

MAX_MODELS = 16
MAX_REPAIRS = 256


@dataclass(eq=False, slots=True)
class Record:
    """One module's part of that. DataParallel's replicas share their original's.

    Attributes:
        name: the module's path from its model, such as ``Net.encoder.0``.
        kind: its class name.
        is_block: whether it stands for an ``amp.autocast`` block instead of a module.
        settled: the kinds of call that were watched once and needed no repair.
        needs_watch: whether an op in its own code had to be repaired.
        fp32_functions: the (Function class, "forward" or "backward") that go straight to fp32.
        output_dtypes: the floating types it returned while watched.
        nested_in: the state in which other modules call it.
        called_directly: whether it has been the outermost call of a forward pass.
        called_in_island: whether a forward pass has called it with autocast turned off.
        last_pass, uses: the latest outermost call that used it, and how often.
        weights_version: tells whether its weights were edited between those uses.
    """

    name: str
    kind: str
    is_block: bool = False
    settled: set[Hashable] = field(default_factory=set)
    needs_watch: bool = False
    fp32_functions: set[tuple[type, str]] = field(default_factory=set)
    output_dtypes: set[torch.dtype] = field(default_factory=set)
    nested_in: CastState | None = None
    called_directly: bool = False
    called_in_island: bool = False
    last_pass: int = 0
    uses: int = 0
    weights_version: int = 0

    def watch_from_now_on(self) -> None:
        self.needs_watch = True
        self.settled.clear()

    def __str__(self) -> str:
        return self.name if self.name == self.kind else f"{self.name} ({self.kind})"


@dataclass(frozen=True)
class Repair:
    """An op or custom Function that refused its dtypes and now runs in fp32."""

    module: str
    operation: str
    cause: str
    fix: str


class Process:
    """The state that the forward side shares between threads."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: The 16-bit type of the latest ``initialize``. None turns the function casts off.
        self.half_dtype: torch.dtype | None = None
        self.wrappers: weakref.WeakSet[CastForward] = weakref.WeakSet()
        self.models: deque[list[Record]] = deque(maxlen=MAX_MODELS)
        self.repairs: dict[tuple[str, str], Repair] = {}
        self.warned: set[tuple[str, str]] = set()
        self.fp32_classes: weakref.WeakSet[type] = weakref.WeakSet()
        self.unchecked_statistics: weakref.WeakSet[StatisticsGuard] = weakref.WeakSet()
        #: Given the ids of a module's weights before each outermost call, to bring them up to date.
        self.before_call: Callable[[list[int]], None] | None = None


process = Process()
