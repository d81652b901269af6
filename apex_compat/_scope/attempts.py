"""Telling whether a call that failed can be run again with nothing done twice."""

import contextlib
import random
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from apex_compat._policy import HALF_DTYPES, NARROW_DTYPES
from apex_compat._scope import state
from apex_compat._scope.nested import tensors_in
from apex_compat._scope.widening import may_be_statistics, version

#: Doing one of these twice is the same as doing it once.
_REPEATABLE = frozenset("resize_ resize_as_ requires_grad_ detach_".split())
#: These can be repeated too, unless the call has read the values that they overwrite.
_FILLS = frozenset({"fill_", "zero_"})
_METADATA = frozenset("__get__ dim numel size stride is_contiguous data_ptr".split()) | _REPEATABLE
_WRITING_OPERATORS = frozenset(
    f"__{name}__" for name in "setitem set iadd isub imul itruediv idiv ipow iand ior ixor".split()
)
_CASTS = frozenset("to half bfloat16 type type_as copy_".split())
TENSOR_HOLDERS = (torch.Tensor, list, tuple)


class Attempt:
    """A call's tensor arguments and its side effects so far, recorded in case it must be retried.

    Attributes:
        ran_in_half: whether autocast has run one of its ops in half.
    """

    def __init__(self, args: Iterable[Any]) -> None:
        self.ran_in_half = False
        self._effects = state.local.state.effects
        self._given: list[torch.Tensor] = []
        self._versions: list[int | None] = []
        self.was_given(args)
        self._statistics = [(t, t.clone()) for t in self._given if may_be_statistics(t)]
        self._written: list[weakref.ref[torch.UntypedStorage]] = []
        self._read: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._own_generator = False
        self._rewind = _random_states({t.device for t in self._given if t.is_cuda})

    def was_given(self, values: Iterable[Any]) -> None:
        tensors = tensors_in([value for value in values if isinstance(value, TENSOR_HOLDERS)])
        self._given += tensors
        self._versions += map(version, tensors)

    def include(self, inner: "Attempt") -> None:
        """Add the side effects of a custom Function that ran inside this call."""
        self._written += inner._written
        self._read |= inner._read
        self._own_generator |= inner._own_generator
        self.ran_in_half |= inner.ran_in_half

    def saw_half(self) -> bool:
        return any(tensor.dtype in NARROW_DTYPES for tensor in self._given)

    def note_op(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        """Record what one op read and wrote.

        The arguments' version counters miss writes through ``.data``, and writes to other tensors.
        """
        in_place = name.endswith("_") and not name.endswith("__") and name not in _REPEATABLE
        operands = _storages(tensors_in((args, kwargs)))
        if name in _FILLS:
            in_place = any(storage in self._read for storage in operands)
        elif name not in _METADATA:
            self._read.update(operands)
        targets = [kwargs.get("out")]
        if in_place or name in _WRITING_OPERATORS or kwargs.get("inplace"):
            targets += args[:1]
        elif name in ("batch_norm", "instance_norm"):
            targets += args[1:3]
        self._written += map(weakref.ref, _storages(tensors_in(targets)))
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self._own_generator |= generator is not torch.default_generator
        if getattr(result, "dtype", None) in HALF_DTYPES and name not in _CASTS:
            self.ran_in_half |= any(t.dtype is torch.float32 and t.dim() for t in tensors_in(args))

    def undo(self, error: BaseException) -> bool:
        """Undo the failed call's side effects. If that is impossible, return False instead."""
        if self._own_generator or state.local.state.effects != self._effects:
            return False
        if list(map(version, self._given)) != self._versions:
            return False
        # Clearing the call's frames frees its temporaries. A written storage that is still alive
        # after that is a lasting side effect.
        if self._written:
            _clear_frames(error)
        restorable = set(map(id, _storages(tensor for tensor, _ in self._statistics)))
        if any(alive() is not None and id(alive()) not in restorable for alive in self._written):
            return False
        for tensor, values in self._statistics:
            tensor.data.copy_(values)
        for rewind in self._rewind:
            rewind()
        return True


def _clear_frames(error: BaseException) -> None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with contextlib.suppress(RuntimeError):  # it is still running
            frame.clear()
            len(frame.f_locals)  # before Python 3.13, this drops what `locals()` has copied
    if error.__context__ is not None:
        _clear_frames(error.__context__)


def _storages(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    found = []
    for tensor in tensors:
        try:
            found.append(tensor.untyped_storage())
        except (NotImplementedError, RuntimeError):  # it is sparse, or belongs to vmap
            continue
    return found


def _random_states(gpus: Iterable[torch.device]) -> list[Callable[[], object]]:
    """For each global random generator, a function that restores its present state."""
    rewind: list[Callable[[], object]] = [
        partial(torch.set_rng_state, torch.get_rng_state()),
        partial(random.setstate, random.getstate()),
    ]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        rewind.append(partial(numpy.set_state, numpy.get_state(legacy=False)))
    for gpu in gpus:
        if not torch.cuda.is_current_stream_capturing():
            rewind.append(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(gpu), gpu))
    return rewind
