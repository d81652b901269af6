"""A thread's cast state: reading it, and running code under a different state."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from apex_compat import _torch_private
from apex_compat._scope import scope_key
from apex_compat._scope.sites import Site


class Autocast(NamedTuple):
    """torch's autocast settings for a region's device.

    For the CPU they include CUDA's if there is a GPU, since a model may move its tensors there.
    """

    device_type: str
    settings: tuple[tuple[str, bool, torch.dtype], ...]
    cached: bool = False

    @classmethod
    def current(cls, device_type: str) -> Autocast:
        settings = [
            (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in _with_cuda(device_type)
        ]
        return cls(device_type, tuple(settings), torch.is_autocast_cache_enabled())

    @classmethod
    @functools.cache
    def on(cls, device_type: str, dtype: torch.dtype) -> Autocast:
        """Settings that turn autocast on, with its weight cache off.

        The cache misses edits of a weight, and a copy cached under ``no_grad`` cuts the gradient
        of later uses.
        """
        return cls(device_type, tuple((each, True, dtype) for each in _with_cuda(device_type)))

    @property
    def enabled(self) -> bool:
        return self.settings[0][1]

    def off(self) -> Autocast:
        return self._replace(settings=tuple((d, False, dtype) for d, _, dtype in self.settings))

    def apply(self) -> None:
        # torch.autocast costs several times as much, and refuses CUDA where there is no GPU.
        for device, enabled, dtype in self.settings:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self.cached)


@functools.cache
def _with_cuda(device_type: str) -> tuple[str, ...]:
    # `device_count` only asks NVML. `is_available` would start the driver, after which a forked
    # child could not use CUDA.
    has_gpu = device_type == "cpu" and torch.cuda.device_count() > 0
    return (device_type, "cuda") if has_gpu else (device_type,)


class Replay(NamedTuple):
    """Set while backward runs code whose forward pass ran under the user's own autocast.

    Attributes:
        autocast: the forward pass's settings, to apply for a recomputation.
        pending: whether enabling grad mode will apply them. False once the code has entered an
            autocast block of its own.
        imposed: whether we have applied them.
    """

    autocast: Autocast
    pending: bool
    imposed: bool = False


class Region(NamedTuple):
    """Our part of a scope: the settings that torch's autocast state does not hold.

    Attributes:
        device_type: the device whose autocast settings are read and changed.
        dtype: the dtype of amp's autocast, or None. An fp32 island does not change it.
        in_amp: inside an initialized model or ``amp.autocast``, where `scope_key` is on.
        paused: inside ``disable_casts`` or a ``keep_fp32`` module.
        in_user_autocast: inside the user's own autocast, under ``protect``.
        user_autocast_off: inside a nested block that turns the user's autocast off.
        replay: set during the backward pass of code that ran under the user's autocast.
        watcher: the mode that repairs ops, while they are watched.
        probing: whether modules look for the first output that is not finite.
        compiled: inside what ``torch.compile`` returned.
    """

    device_type: str = "cpu"
    dtype: torch.dtype | None = None
    in_amp: bool = False
    paused: bool = False
    in_user_autocast: bool = False
    user_autocast_off: bool = False
    replay: Replay | None = None
    watcher: TorchFunctionMode | None = None
    probing: bool = False
    compiled: bool = False

    def but(self, **changes: Any) -> Region:
        """A region that differs in these fields. Equal regions are one object, for speed."""
        return _changed(self, **changes)


OUTSIDE = Region()
_regions = {OUTSIDE: OUTSIDE}


@functools.cache
def _changed(region: Region, **changes: Any) -> Region:
    region = region._replace(**changes)
    return _regions.setdefault(region, region)


class ThreadState:
    """One thread's innermost scope, and what the code in it has done.

    Attributes:
        effects: counts module calls and backward passes. A call that made any is not retried.
        repairs, replays: count the ops that were repaired, and the times that we turned on the
            user's autocast.
        attempt: the call of a custom Function that is being tried, if any.
        new_context: a custom Function's context, between its creation and its ``forward``.
        blocks: the open autocast and grad-mode context managers, each with the scope change to undo
            when it exits.
        forward_pass: a number that identifies the present outermost module call.
    """

    def __init__(self) -> None:
        self.site: Site | None = None
        self.region = OUTSIDE
        self.effects = self.repairs = self.replays = self.forward_pass = 0
        self.attempt: Any = None
        self.new_context: Any = None
        self.blocks: list[tuple[object, Any]] = []


class _Local(threading.local):
    __slots__ = ()  # without this, torch.compile before 2.5 cannot find `state`

    def __init__(self) -> None:
        self.state = ThreadState()


local = _Local()
#: The threads whose module calls must take `protect`'s slow path: under the user's own autocast,
#: they are being watched, have turned it off, or are replaying.
slow_path_threads: set[ThreadState] = set()


class Scope(NamedTuple):
    """All that decides an op's dtype, as a value. ``autocast=None`` leaves torch's as it is."""

    site: Site | None
    region: Region
    autocast: Autocast | None = None

    @classmethod
    def current(cls, device_type: str | None = None) -> Scope:
        thread = local.state
        autocast = Autocast.current(device_type or thread.region.device_type)
        return cls(thread.site, thread.region, autocast)

    def but(self, **changes: Any) -> Scope:
        """With these fields of the region changed."""
        return Scope(self.site, self.region.but(**changes), self.autocast)

    def without_autocast(self) -> Scope:
        autocast = self.autocast or Autocast.current(self.region.device_type)
        return Scope(self.site, self.region, autocast.off())

    def casting(self, dtype: torch.dtype) -> Scope:
        """With amp's autocast on."""
        region = self.region.but(dtype=dtype, paused=False, in_amp=True)
        return Scope(self.site, region, Autocast.on(region.device_type, dtype))

    def island(self) -> Scope:
        """With amp's casts and autocast off."""
        return self.without_autocast().but(paused=True)

    def paused(self) -> Scope:
        """With amp's casts off. A user's own autocast is left alone."""
        return self.but(paused=True) if self.region.dtype is None else self.island()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function in this scope."""
        change = Change(self)
        try:
            try:
                change._apply()
                return function(*args, **kwargs)
            finally:
                change.undo()
        except BaseException:
            change.undo()  # again, since a KeyboardInterrupt may have cut the first short
            raise


def here() -> Scope:
    """The present scope, without the cost of reading autocast's settings."""
    thread = local.state
    return Scope(thread.site, thread.region)


class Change:
    """The move from the present scope to another. `undo` is safe at any point, even twice."""

    __slots__ = ("_after", "_attempt", "_before", "_had_mode")

    def __init__(self, after: Scope) -> None:
        self._after, self._attempt = after, local.state.attempt
        self._before = Scope.current(after.autocast.device_type) if after.autocast else here()
        # While the watcher is running an op, torch has taken it off its stack.
        watcher = self._before.region.watcher
        self._had_mode = watcher is not None and watcher in _torch_private.function_modes()

    def _apply(self) -> None:
        after, before = self._after, self._before
        _enter(after)
        if after.region.in_amp is not before.region.in_amp:
            scope_key.turn(after.region.in_amp)
        if (watcher := after.region.watcher) is not before.region.watcher:
            _torch_private.set_function_mode(watcher or before.region.watcher, watcher is not None)

    def undo(self) -> None:
        after, before = self._after, self._before
        watcher = local.state.region.watcher or after.region.watcher or before.region.watcher
        if watcher is not None:
            _torch_private.set_function_mode(watcher, self._had_mode)
        _enter(before)
        local.state.attempt = self._attempt
        if after.region.in_amp is not before.region.in_amp:
            scope_key.turn(before.region.in_amp)
        if after.region.dtype is not None and before.region.dtype is None:
            torch.clear_autocast_cache()  # the next call may find other weights

    def apply(self) -> None:
        try:
            self._apply()
        except BaseException:
            self.undo()
            raise

    __enter__ = apply

    def __exit__(self, *error: object) -> None:
        try:
            self.undo()
        except BaseException:
            self.undo()
            raise


def _enter(scope: Scope) -> None:
    thread = local.state
    replay, region = thread.region.replay, scope.region
    thread.site, thread.region = scope.site, region
    if region.replay is not replay and any(r and r.imposed for r in (replay, region.replay)):
        torch.clear_autocast_cache()  # replay has no torch.autocast.__exit__ to clear it
    if region.in_user_autocast and (region.watcher or region.user_autocast_off or region.replay):
        slow_path_threads.add(thread)
    elif slow_path_threads:
        slow_path_threads.discard(thread)
    if scope.autocast is not None:
        scope.autocast.apply()
