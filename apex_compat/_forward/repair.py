"""Running an op again in fp32 when it refuses its dtypes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from apex_compat import _torch_private
from apex_compat._forward import refusals, state
from apex_compat._forward.nested import Mapper, saturated, widen
from apex_compat._policy import HALF_DTYPES, NARROW_DTYPES

#: These run arbitrary code, with effects that a second attempt would repeat.
_NEVER_RETRIED = frozenset({"backward", "grad", "apply_", "map_", "map2_", "__set__"})


class Widened:
    """fp32 stand-ins for the half tensors of one call, and the way back from them."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor, int | None]] = {}
        self._originals: dict[int, torch.Tensor] = {}

    def __call__(self, value: Any) -> Any:
        return Mapper(self._widen)(value)

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def write_back(
        self, result: Any, also: Sequence[torch.Tensor] = (), saturate: bool = False
    ) -> Any:
        """Repeat in-place writes on the originals, which take their stand-ins' place in ``result``.

        Args:
            also: stand-ins known to be written although their version has not moved.
            saturate: store the largest finite value where a finite one is out of range.
        """
        written = {}
        for original, copy, before in self._copies.values():
            if version(copy) != before or any(copy is other for other in also):
                source = saturated(copy, original.dtype) if saturate else copy
                written[id(copy)] = original.copy_(source)
            elif may_be_statistics(original):
                original.data.copy_(copy)
        return Mapper(lambda tensor: written.get(id(tensor), tensor))(result)

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in NARROW_DTYPES:
            return tensor
        if id(tensor) not in self._copies:
            recording = torch.is_grad_enabled()
            # Inference tensors have no version counter, and we need one to see writes.
            with torch.inference_mode(False), torch.set_grad_enabled(recording):
                copy = widen(tensor)
            self._copies[id(tensor)] = (tensor, copy, version(copy))
            self._originals[id(copy)] = tensor
        return self._copies[id(tensor)][1]


def may_be_statistics(tensor: torch.Tensor) -> bool:
    """Kernels update running statistics without moving a version counter."""
    plain = tensor.layout is torch.strided and not tensor.is_inference()
    return plain and tensor.dim() == 1 and tensor.is_contiguous() and not tensor.requires_grad


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else _torch_private.version(tensor)


class _RepairMode(TorchFunctionMode):
    """Sees each op alone, so a retry repeats none of the user's code."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except refusals.ERRORS as error:
            # The failing attempt is made every time. It may have saved tensors, and a checkpoint
            # needs its recomputation to save the same sequence as its forward pass.
            return _retry(func, args, kwargs, error)


def _retry(func: Callable[..., Any], args: Any, kwargs: Any, error: Exception) -> Any:
    name = getattr(func, "__name__", str(func))
    record = state.local.state.record
    if record is None or name in _NEVER_RETRIED or not refusals.is_refusal(error):
        raise error
    widened = Widened()
    if kwargs.get("dtype") in HALF_DTYPES:
        kwargs = {**kwargs, "dtype": torch.float32}
    wide_args, wide_kwargs = widened((args, kwargs))
    try:
        with state.without_autocast():
            result = func(*wide_args, **wide_kwargs)
    except torch.cuda.OutOfMemoryError:
        raise
    except refusals.ERRORS:
        raise error from None
    result = widened.write_back(result, saturate="without overflow" in str(error))
    record.watch_from_now_on()
    refusals.note_repair(record, name, error, refusals.op_fix(name, error))
    return result


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Repair the ops of this block, at a few microseconds for each op that it runs."""
    watched = state.local.state.region.watched
    if watched or refusals.repair_mode() == "off" or torch.jit.is_tracing():
        yield
        return
    with state.amended(watched=True), _RepairMode():
        yield
