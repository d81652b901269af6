"""The loss scale. While it is dynamic it lives on the device, and moves there."""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from apex_compat._kernels import step as kernels
from apex_compat._update.readback import Readback

Scale = float | torch.Tensor

#: fp32's smallest normal number. Below it the reciprocal would soon be infinite.
_SMALLEST = 2.0**-126
_LARGEST = torch.finfo(torch.float32).max


def checked_scale(name: str, value: Any) -> float:
    """A scale as a float. Strings are accepted, since scales often come from a command line."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not _SMALLEST <= number <= _LARGEST:
        raise ValueError(
            f"{name} is {value!r}, but a loss scale must be a positive, finite number. "
            "Use a power of two such as 128.0"
            + (', or "dynamic".' if name == "loss_scale" else ".")
        )
    return number


def float_from_bits(bits: int) -> float:
    return float(struct.unpack("f", struct.pack("i", bits))[0])


def new_flag(device: torch.device | str) -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


def either(flag: torch.Tensor, other: torch.Tensor | None) -> torch.Tensor:
    return flag if other is None or other is flag else flag | other.to(flag.device)


def is_same_scale(one: Scale, other: Scale) -> bool:
    """Whether two snapshots are known to be equal, without asking the device."""
    return one is other or (isinstance(one, float) and isinstance(other, float) and one == other)


class LossScale:
    """A static or dynamic loss scale, with apex's rules.

    Reading ``value`` or ``unskipped`` waits for the device. Training does neither.

    Attributes:
        overflow: the flag of the latest pass. Each pass gets a new one, so it is safe to keep.
        overrides: how often the script has set or moved the scale itself.
    """

    def __init__(
        self,
        value: float,
        *,
        dynamic: bool,
        factor: float = 2.0,
        window: int = 2000,
        minimum: float | None = None,
        maximum: float = 2.0**24,
    ) -> None:
        self.dynamic = dynamic
        self.factor, self.window = factor, window
        self.minimum, self.maximum = minimum, maximum
        self.overflow = new_flag("cpu")
        self.overrides = 0
        self._snapshot: torch.Tensor | None = None
        self._on_host = (value, 0)
        self._on_device: torch.Tensor | None = None

    @property
    def value(self) -> float:
        return self._read()[0]

    @value.setter
    def value(self, value: float) -> None:
        self.assign(checked_scale("The loss scale", value), self.unskipped)

    @property
    def unskipped(self) -> int:
        """Passes since the scale last changed."""
        return self._read()[1]

    @unskipped.setter
    def unskipped(self, count: int) -> None:
        self.assign(self.value, int(count))

    @property
    def is_one(self) -> bool:
        return not self.dynamic and self.value == 1.0

    def assign(self, value: float, unskipped: int) -> None:
        self._on_host = (value, unskipped)
        if self._on_device is not None:  # in place, since a captured graph holds its address
            self._on_device.copy_(self._from_host("cpu"))
        self.overrides, self._snapshot = self.overrides + 1, None

    def snapshot(self, device: torch.device) -> Scale:
        """The current scale. Later updates leave it alone, so autograd may save it."""
        if not self.dynamic:
            return self.value
        state = self._state(device)
        if self._snapshot is None or self._snapshot.device != state.device:
            self._snapshot = self._scale.clone()
        return self._snapshot

    def update(self, loss: torch.Tensor | None = None) -> torch.Tensor | None:
        """Count one pass by ``overflow``. Returns the device's state, if the scale is dynamic.

        Args:
            loss: lets the scale stop falling when it is the loss itself that is not finite.
        """
        if not self.dynamic:
            value, unskipped = self._read()
            self._on_host, self._on_device = (value, unskipped + 1), None
            return None
        state = self._state(self.overflow.device)
        kernels.update_scale(
            state,
            self.overflow,
            loss,
            factor=self.factor,
            window=self.window,
            min_scale=self.minimum or _SMALLEST,
            max_scale=min(self.maximum, _LARGEST),
        )
        self._snapshot = None
        return state

    def _read(self) -> tuple[float, int]:
        if self._on_device is None:
            return self._on_host
        bits, unskipped, *_ = Readback(self._on_device, wait=True).values()
        return float_from_bits(bits), unskipped

    def _state(self, device: torch.device) -> torch.Tensor:
        """The state that `kernels.update_scale` describes. It stays on its first accelerator."""
        if self._on_device is None:
            return self._keep(self._from_host(device))
        if self._on_device.is_cpu and device.type != "cpu":
            return self._keep(self._on_device.to(device))
        return self._on_device

    def _from_host(self, device: torch.device | str) -> torch.Tensor:
        value, unskipped = self._on_host
        (bits,) = struct.unpack("i", struct.pack("f", value))
        return torch.tensor([bits, min(unskipped, 2**30), 0, 0], dtype=torch.int32, device=device)

    def _keep(self, state: torch.Tensor) -> torch.Tensor:
        self._on_device, self._scale = state, state.view(torch.float32)[0]
        return state


@dataclass(frozen=True, eq=False)
class ScaleSnapshot:
    """The scale that one pass uses. It is a tensor if it is dynamic."""

    loss_id: int
    scaler: LossScale
    value: Scale

    def new_flag(self) -> torch.Tensor | None:
        """An overflow flag for the pass. A static scale checks nothing."""
        return new_flag(self.value.device) if isinstance(self.value, torch.Tensor) else None


@dataclass(eq=False)
class Check:
    """One pass's overflow flag, which its optimizers share. It updates the scale only once."""

    loss_id: int
    scaler: LossScale
    flag: torch.Tensor
    overrides: int
    counted: bool = False

    @classmethod
    def of(cls, snapshot: ScaleSnapshot, flag: torch.Tensor) -> "Check":
        return cls(snapshot.loss_id, snapshot.scaler, flag, snapshot.scaler.overrides)


def move_scales(
    checks: Iterable[Check], loss: torch.Tensor | None = None
) -> Iterator[tuple[int, torch.Tensor]]:
    """Update each scale once for all its checks. Yields its loss id and its new state."""
    flags: dict[tuple[int, LossScale], torch.Tensor] = {}
    for check in checks:
        if not check.counted and check.overrides == check.scaler.overrides:
            key = (check.loss_id, check.scaler)
            flags[key] = either(check.flag, flags.get(key))
        check.counted = True
    for (loss_id, scaler), flag in flags.items():
        scaler.overflow = flag
        if (state := scaler.update(loss)) is not None:
            yield loss_id, state
