"""Sites, the places that open scopes, and what has been learned about them. They hold no tensor."""

import enum
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

MAX_REPAIRS = 256
#: A scope that may stay open for the whole run is watched for this many backward passes, or this
#: many model calls without grad mode, whichever comes first.
_WATCHED_PASSES, _WATCHED_CALLS = 2, 256
_MAX_CALL_KEYS = 64
_CALLERS = 10


class Opener(enum.Enum):
    WRAPPER = enum.auto()  # a module of an initialized model
    MODULE = enum.auto()  # any other module
    BLOCK = enum.auto()  # a `with` statement or a method
    SCRIPT = enum.auto()  # the script, after a call of an initialized model


@dataclass(eq=False, slots=True)
class Site:
    """A module, a method or a line of the script.

    Attributes:
        name: such as ``Net.encoder.0``, or a file and line.
        label: a module's class name, or what the line does.
        settled: a key for each kind of call that was watched once and needed no repair. Calls
            differ in kind by train or eval mode, argument types and the like.
        needs_watch: whether an op in its own code had to be repaired.
        fp32_functions: the (Function class, "forward" or "backward") that go straight to fp32.
        output_dtypes: the floating types that it returned while watched.
        watch_ends: the value of ``log.passes`` at which watching stops.
        calls_left: how many more model calls without grad mode are watched.
    """

    name: str
    label: str
    opener: Opener
    settled: set[Hashable] = field(default_factory=set)
    needs_watch: bool = False
    fp32_functions: set[tuple[type, str]] = field(default_factory=set)
    output_dtypes: set[torch.dtype] = field(default_factory=set)
    watch_ends: int = 0
    calls_left: int = 0

    def is_settled(self, call_key: Hashable) -> bool:
        return call_key in self.settled or len(self.settled) >= _MAX_CALL_KEYS

    def watch_from_now_on(self) -> None:
        self.needs_watch = True
        self.settled.clear()

    def start_watch(self) -> None:
        self.watch_ends, self.calls_left = log.passes + _WATCHED_PASSES, _WATCHED_CALLS

    def count_call(self) -> bool:
        """Count a module call, and return whether the watch should go on."""
        self.calls_left -= not torch.is_grad_enabled()
        return self.needs_watch or (log.passes < self.watch_ends and self.calls_left > 0)

    def __str__(self) -> str:
        return self.name if self.name == self.label else f"{self.name} ({self.label})"


@dataclass(frozen=True)
class Repair:
    """An op or custom Function that refused its dtypes and now runs in fp32."""

    module: str
    operation: str
    cause: str
    fix: str


class Log:
    """The repairs, warnings and sites that all threads share.

    Attributes:
        passes: how many backward passes have ended, not counting those inside another.
        lines: the sites of the script's lines.
    """

    def __init__(self) -> None:
        self.passes = 0
        self.reset()

    def reset(self) -> None:
        self.repairs: dict[tuple[str, str], Repair] = {}
        self.warned: set[tuple[str, str]] = set()
        self.lines: dict[Hashable, Site] = {}


log = Log()


def callers() -> int:
    """A hash of the call stack, so that calls of one helper from different lines are told apart."""
    frame, places = sys._getframe(2), []
    for _ in range(_CALLERS):
        places += [id(frame.f_code), frame.f_lasti]
        if (frame := frame.f_back) is None:  # type: ignore[assignment]
            break
    return hash(tuple(places))


def users_line() -> str:
    """The innermost running line that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        frame.f_code.co_filename.startswith("<apex_compat")
        or str(frame.f_globals.get("__name__")).startswith(("torch.", "apex_compat.", "contextlib"))
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
