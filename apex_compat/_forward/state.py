"""A thread's cast state: reading it, and running a block in another one."""

from __future__ import annotations

import functools
import threading
from typing import Any, NamedTuple

import torch

from apex_compat._forward import scope_key
from apex_compat._forward.records import Record


class Region(NamedTuple):
    """What amp has asked of the code that is running.

    Attributes:
        device_type: whose autocast state matters here.
        dtype: what amp turned autocast on in, or None. An fp32 island does not change it.
        paused: inside ``disable_casts`` or a ``keep_fp32`` module.
        watched: ops that refuse their dtypes are being repaired.
        half: inside a model or block that computes in 16 bits, where `scope_key` is on.
    """

    device_type: str = "cpu"
    dtype: torch.dtype | None = None
    paused: bool = False
    watched: bool = False
    half: bool = False

    def but(self, **changes: Any) -> Region:
        """A region that differs in these fields. Equal regions are one object, for speed."""
        return _changed(self, **changes)


OUTSIDE = Region()
_regions = {OUTSIDE: OUTSIDE}


@functools.cache
def _changed(region: Region, **changes: Any) -> Region:
    region = region._replace(**changes)
    return _regions.setdefault(region, region)


class Autocast(NamedTuple):
    """torch's autocast settings for a region's device, and for CUDA if that is another.

    A model that starts on the CPU may go on to a GPU, so there both count.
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
    def on(cls, device_type: str, dtype: torch.dtype) -> Autocast:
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
    # Counting asks NVML. `is_available` would start the driver, after which a fork cannot use it.
    has_gpu = device_type == "cpu" and torch.cuda.device_count() > 0
    return (device_type, "cuda") if has_gpu else (device_type,)


class ThreadState:
    """One thread's place in a model.

    Attributes:
        record: the innermost wrapped module that is running, if any.
        region: see `Region`.
        effects: counts module calls and backward passes. Code that moved it cannot be retried.
        forward_pass: tells outermost calls apart.
        new_context: a custom Function's context, between its creation and its ``forward``.
    """

    def __init__(self) -> None:
        self.record: Record | None = None
        self.region = OUTSIDE
        self.effects = 0
        self.forward_pass = 0
        self.new_context: Any = None

    @property
    def outside(self) -> bool:
        return self.record is None and self.region == OUTSIDE


class _Local(threading.local):
    __slots__ = ()  # without this, torch.compile before 2.5 cannot find `state`

    def __init__(self) -> None:
        self.state = ThreadState()


local = _Local()


class CastState(NamedTuple):
    """All that decides an op's dtype, as a value."""

    record: Record | None
    region: Region
    autocast: Autocast

    @classmethod
    def current(cls, device_type: str | None = None) -> CastState:
        thread = local.state
        autocast = Autocast.current(device_type or thread.region.device_type)
        return cls(thread.record, thread.region, autocast)

    def apply(self) -> None:
        thread = local.state
        thread.record, thread.region = self.record, self.region
        self.autocast.apply()
        scope_key.turn(self.region.half)

    def without_autocast(self) -> CastState:
        return self._replace(autocast=self.autocast.off())


class entered:
    """Runs a block in a cast state."""

    __slots__ = ("_previous", "_state")

    def __init__(self, state: CastState) -> None:
        self._state = state

    def __enter__(self) -> None:
        self._previous = CastState.current(self._state.autocast.device_type)
        self._state.apply()

    def __exit__(self, *exception: object) -> None:
        self._previous.apply()
        if self._state.region.dtype is not None and self._previous.region.dtype is None:
            torch.clear_autocast_cache()  # the next call may find other weights


def casting(device_type: str, dtype: torch.dtype) -> CastState:
    """The current state with amp's autocast on.

    The weight cache stays off: it misses edits of a weight, and a copy cached under ``no_grad``
    cuts the gradient of later uses. See `layers.call_sharing_weights` for where it is needed.
    """
    thread = local.state
    region = thread.region.but(device_type=device_type, dtype=dtype, paused=False, half=True)
    return CastState(thread.record, region, Autocast.on(device_type, dtype))


class amended:
    """Runs a block with some fields of the region changed. torch's own state is slow to touch."""

    __slots__ = ("_changes", "_previous")

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._previous = local.state.region
        local.state.region = self._previous.but(**self._changes)
        scope_key.turn(local.state.region.half)

    def __exit__(self, *exception: object) -> None:
        local.state.region = self._previous
        scope_key.turn(self._previous.half)


def without_autocast(device_type: str | None = None) -> entered:
    """A block with autocast off, for this device or the region's."""
    return entered(CastState.current(device_type).without_autocast())


def island() -> entered:
    """A block with amp's casts and autocast off."""
    state = CastState.current().without_autocast()
    return entered(state._replace(region=state.region.but(paused=True)))


def paused() -> entered | amended:
    """A block with amp's casts off. A user's own autocast is left alone."""
    return amended(paused=True) if local.state.region.dtype is None else island()
