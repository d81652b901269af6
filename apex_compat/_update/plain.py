"""Telling the half gradients of a plain ``backward()`` from those that a scaled pass left behind.

As in apex, scaled gradients stay on the model after the step, and they reach the weights of other
optimizers too. A hook on each weight says exactly which ones a backward pass has written to.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from apex_compat._policy import HALF_DTYPES

#: On a gradient that is scaled, or that a master has already been given.
_SPENT = "_amp_spent"


class PlainGradients:
    """Watches one optimizer's half weights."""

    def __init__(self) -> None:
        # Both hold weights by id: those written to since we last looked, and by a plain pass.
        self._written: dict[int, Tensor] = {}
        self._plain: dict[int, Tensor] = {}
        self._hooks: dict[int, tuple[weakref.ref[Tensor], RemovableHandle]] = {}
        weakref.finalize(self, _remove, self._hooks, self._written)

    def watch(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            known = id(weight) in self._hooks and self._hooks[id(weight)][0]() is weight
            if (
                not known
                and weight.dtype in HALF_DTYPES
                and weight.requires_grad
                and not is_lazy(weight)
            ):
                # A builtin, since a Python function would cost three times as much in each pass.
                note = functools.partial(self._written.__setitem__, id(weight))
                hook = weight.register_post_accumulate_grad_hook(note)
                self._hooks[id(weight)] = weakref.ref(weight), hook

    def stop(self) -> None:
        _remove(self._hooks, self._written)

    def scaled_pass_begins(self) -> None:
        self._plain.update(self._written)
        self._written.clear()

    def scaled_pass_ends(self, mine: bool) -> None:
        """``mine`` is whether the pass was given this optimizer, whose step will `forget`."""
        for weight in () if mine else list(self._written.values()):
            self._plain.pop(id(weight), None)
            _spend([weight])
        self._written.clear()

    def reached(self) -> list[Tensor]:
        """The weights that a plain backward pass has written to since the last call."""
        self.scaled_pass_begins()
        weights, self._plain = list(self._plain.values()), {}
        return weights

    def take(self, weights: list[Tensor]) -> list[Tensor]:
        """Those of the weights with a new unscaled gradient, which may have been assigned too."""
        reached = set(map(id, self.reached()))
        found = [
            weight
            for weight in weights
            if weight.grad is not None
            and (id(weight) in reached or not hasattr(weight.grad, _SPENT))
        ]
        _spend(found)
        return found

    def forget(self, weights: list[Tensor]) -> None:
        """After a step or a zeroing: no gradient that exists now is new."""
        self.reached()
        _spend(weights)


def _spend(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if (grad := weight.grad) is not None:
            setattr(grad, _SPENT, True)


def _remove(hooks: dict[int, tuple[Any, RemovableHandle]], written: dict[int, Tensor]) -> None:
    for _, hook in hooks.values():
        hook.remove()
    hooks.clear()
    written.clear()
