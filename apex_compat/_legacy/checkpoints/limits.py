"""Keeps the memory, time and stack that a pickle takes in proportion to its length.

A pickle can refer to an earlier value in two bytes. So it can have one list copied a million times,
or use as a key a tuple that holds another twice over, sixty levels deep, whose hash never ends.
"""

import collections
from collections.abc import Collection, Iterable
from typing import Any

from apex_compat._legacy.checkpoints.refusals import TooCostly

__all__ = ["Limits"]

# Work is counted in bytes copied or items hashed. Honest pickles need under 8 for each byte.
_WORK_PER_BYTE = 32
_FREE_WORK = 1 << 22
_WORK_PER_COPIED_ITEM = 8
#: Python hashes and frees some containers by recursion in C, with no check of the stack.
_DEPTH = 1000
_DEPTH_THROUGH_CYCLES = 20_000
#: Each integer below this, but for -1, is its own hash.
_OWN_HASH = (1 << 61) - 1


class Limits:
    """The account of one pickle."""

    def __init__(self, size: int) -> None:
        self._work = _FREE_WORK + _WORK_PER_BYTE * size
        #: The tables below go by id, so what is in them has to stay alive.
        self._alive: list[object] = []
        self._depths: dict[int, int] = {}
        self._held: set[int] = set()
        self._depth_through_cycles = 0
        self._weights: dict[int, int] = {}
        self._hashes: dict[int, dict[int, int]] = collections.defaultdict(dict)

    def spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise TooCostly("building its values takes far more work than its size accounts for")

    def forgo_free_work(self) -> None:
        """For a pickle of which one file may have thousands."""
        self._work -= _FREE_WORK

    def copying(self, values: Iterable[Any]) -> None:
        """Pay for a shallow copy of each value."""
        for value in values:
            if isinstance(value, (str, bytes, bytearray)):
                self.spend(len(value))
            elif isinstance(value, (tuple, list, dict, set, frozenset)):
                self.spend(_WORK_PER_COPIED_ITEM * len(value))

    def hashing(self, container: object, keys: Iterable[Any]) -> None:
        """Pay for putting keys in a dict or a set, which compares those whose hashes are equal."""
        for key in keys:
            kind = type(key)
            if kind is str:  # its hash is salted, so collisions cannot be prepared
                self.spend(len(key) >> 6)
            elif kind is not int or not -_OWN_HASH < key < _OWN_HASH:
                weight = self._weight(key)
                self.spend(weight)
                counts, code = self._hashes[id(container)], hash(key)
                counts[code] = counts.get(code, 0) + 1
                self.spend(weight * (counts[code] - 1))

    def holding(self, container: object, items: Collection[Any] = ()) -> None:
        """Note that the pickle has made ``container``, and is putting ``items`` in it."""
        depths, identity = self._depths, id(container)
        if identity not in depths:
            depths[identity] = 1
            self._alive.append(container)
        if not items or not (inner := depths.keys() & map(id, items)):
            return
        self._held |= inner
        depth = max(map(depths.__getitem__, inner)) + 1
        if depth > depths[identity]:
            if identity in self._held:  # what holds it is now deeper than was noted
                self._depth_through_cycles += depth - depths[identity]
            if depth > _DEPTH or self._depth_through_cycles > _DEPTH_THROUGH_CYCLES:
                raise TooCostly(f"its values are nested more than {_DEPTH} deep")
            depths[identity] = depth

    def was_made(self, value: object) -> bool:
        return id(value) in self._depths

    def _weight(self, key: Any) -> int:
        """The work of hashing a key, or of comparing it with its like."""
        if isinstance(key, (tuple, frozenset)):
            if id(key) not in self._weights:
                self._alive.append(key)
                self._weights[id(key)] = 1 + sum(map(self._weight, key))
            return self._weights[id(key)]
        if isinstance(key, (str, bytes)):
            return 1 + (len(key) >> 6)
        if isinstance(key, (range, slice)):
            return sum(map(self._weight, (key.start, key.stop, key.step)))
        return 1 + (key.bit_length() >> 5 if isinstance(key, int) else 0)
