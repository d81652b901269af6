"""Learning that Python code is about to use a tensor."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class Tripwire:
    """Calls back once, just before any op, method or property is used on an armed tensor.

    An armed tensor has a subclass of `Tensor` as its class. That costs nothing until it is used,
    and it is a plain tensor again before the use goes ahead.

    Args:
        on_touch: a bound method, which is held weakly.
    """

    def __init__(self, on_touch: Callable[[], None]) -> None:
        self._armed: list[Tensor] = []
        callback = weakref.WeakMethod(on_touch)

        def trip(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.disarm()
            if (method := callback()) is not None:
                method()
            return func(*args, **(kwargs or {}))

        self._class = type("Tensor", (Tensor,), {"__torch_function__": classmethod(trip)})

    def arm(self, tensors: Sequence[Tensor]) -> bool:
        """False, with nothing done, unless they are all plain tensors."""
        if set(map(type, tensors)) != {Tensor}:
            return False
        watched = self._class
        for tensor in tensors:
            tensor.__class__ = watched
        self._armed += tensors
        return True

    def disarm(self) -> None:
        armed, self._armed = self._armed, []
        for tensor in armed:
            tensor.__class__ = Tensor
