"""One call of ``torch.load``: its arguments, and the choice of unpickler for its pickle."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from apex_compat._legacy import _torch_private
from apex_compat._legacy.checkpoints.own_saves import OwnSaves
from apex_compat._legacy.checkpoints.refusals import Damaged
from apex_compat._legacy.checkpoints.unpickler import PlainUnpickler
from apex_compat._legacy.checkpoints.window import Window

__all__ = ["Reading", "describe_storage"]


class Reading:
    """``options`` are those of ``pickle.load``. Without ``own``, only plain data loads."""

    def __init__(self, map_location: Any, options: dict[str, Any], own: OwnSaves | None) -> None:
        pickle.Unpickler(io.BytesIO(), **options)  # raises for an option that pickle does not have
        self.map_location = map_location
        self.options: dict[str, Any] = {"encoding": "utf-8"} | options
        self._own = own
        self._checks: list[Callable[[], object]] = []

    def header(self, pickled: bytes) -> Any:
        """A pickle of the format's own bookkeeping, which is plain data in every file."""
        plain = PlainUnpickler(pickled, {"encoding": "latin-1"})
        plain.objects.limits.forgo_free_work()
        return plain.load()

    def content(
        self,
        pickled: bytes,
        load_stored: Callable[[Any], Any],
        window: Window,
        in_stream: bool = False,
    ) -> Any:
        """The saved value. The pickle that is recognised is the very one, in memory, that is run.

        In the stream format the checkpoint may end before ``window`` does, and its storages are
        filled only afterwards.
        """
        if self._own and self._own.wrote(pickled, window, may_be_followed=in_stream):
            whole = _WholeUnpickler(io.BytesIO(pickled), **self.options)
            whole.load_stored = load_stored
            self._checks.append(_torch_private.check_rebuilt_sparse_tensors)
            return whole.load()
        plain = PlainUnpickler(pickled, self.options, load_stored)
        plain.objects.storages_are_filled = not in_stream
        plain.objects.elements += 16 * window.size
        self._checks = plain.objects.later
        return plain.load()

    def check_values(self) -> None:
        """Call this once the storages are filled."""
        for check in self._checks:
            check()


class _WholeUnpickler(pickle.Unpickler):
    load_stored: Callable[[Any], Any]

    def persistent_load(self, saved: Any) -> Any:
        return self.load_stored(saved)

    def find_class(self, module: str, name: str) -> Any:
        # Asking torch.FloatStorage itself for its dtype warns that the class is deprecated.
        is_storage = module == "torch" and name.endswith("Storage")
        known = _torch_private.weights_only_globals() if is_storage else {}
        return known.get(f"torch.{name}") or super().find_class(module, name)


def describe_storage(kind: Any, key: Any, location: Any) -> tuple[torch.dtype, Any, str]:
    """A storage's dtype, key and device, checked, from the three values that a pickle has."""
    dtype = _torch_private.dtype_of_storage_class(kind)
    key, location = (
        value.decode("latin-1") if type(value) is bytes else value for value in (key, location)
    )
    is_key = len(key) < 256 if type(key) is str else type(key) is int and 0 <= key < 1 << 64
    if dtype is None or not is_key or type(location) is not str:
        raise Damaged("it describes a storage wrongly")
    if len(location) > 64 or not location.isprintable():  # torch quotes it in its errors
        raise Damaged("it describes a storage wrongly")
    return dtype, key, location
