"""Telling the half gradients of a plain ``backward()`` from those that a scaled pass left behind.

As in apex, scaled gradients stay on the model after the step, and they reach the weights of other
optimizers too. A hook on each weight says exactly which ones a backward pass has written to.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from apex_compat._policy import HALF_DTYPES
from apex_compat._torch_private import version
from apex_compat._update import gradients
from apex_compat._update.masters import masters_of

#: Marks a half gradient that no master may be given: it is scaled, or was given already.
_SPENT = "_amp_spent"


class PlainGradients:
    """Watches one optimizer's half weights. It knows them by ``id``, and keeps none alive."""

    def __init__(self) -> None:
        self._hooks: dict[int, tuple[weakref.ref[Tensor], RemovableHandle]] = {}
        #: The weights that the running pass, or plain ones since the last scaled pass, wrote to.
        self._written: set[int] = set()
        #: The weights that plain passes wrote to before the last scaled pass.
        self._plain: set[int] = set()
        #: The masters that were given a plain gradient, with that gradient's version.
        self._given: dict[int, tuple[Tensor, int]] = {}
        weakref.finalize(self, _remove, self._hooks)

    def watch(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            known = id(weight) in self._hooks and self._hooks[id(weight)][0]() is weight
            trained = weight.dtype in HALF_DTYPES and weight.requires_grad and not is_lazy(weight)
            if trained and not known:
                hook = weight.register_post_accumulate_grad_hook(_noter(self._written, id(weight)))
                self._hooks[id(weight)] = weakref.ref(weight), hook

    def stop(self) -> None:
        _remove(self._hooks)

    def scaled_pass_begins(self) -> None:
        self._plain |= self._written
        self._written.clear()

    def scaled_pass_ends(self, mine: bool) -> None:
        """Unless the pass was given this optimizer (``mine``), mark its gradients as scaled."""
        if not mine:
            self._plain -= self._written
            _spend(self._weights(self._written))
        self._written.clear()

    def pop_reached(self) -> list[Tensor]:
        """The weights that a plain backward pass has written to since the last call."""
        self.scaled_pass_begins()
        reached, self._plain = self._plain, set()
        return self._weights(reached)

    def give_to_masters(self, weights: list[Tensor]) -> None:
        """Copy each unscaled gradient that is new, assigned or edited to its master.

        Autograd keeps the total of plain passes in the half gradient, so a copy replaces the last.
        """
        reached, new = set(map(id, self.pop_reached())), []
        for weight in weights:
            grad, given = weight.grad, self._given.get(id(weight))
            if grad is None:
                if given is not None:
                    self._given.pop(id(weight))[0].grad = None
                continue
            edited = given is not None and given[1] != version(grad)
            if edited or id(weight) in reached or not hasattr(grad, _SPENT):
                new.append(weight)
        masters = masters_of(new)
        gradients.clear(masters)
        gradients.add_to_masters(new, masters, 1.0, None)
        _spend(new)
        for weight, master in zip(new, masters, strict=True):
            self._given[id(weight)] = master, version(weight.grad)

    def clear_given(self) -> None:
        """Before a scaled pass: clear the masters that were given plain gradients."""
        gradients.clear(master for master, _ in self._given.values())
        self._given.clear()

    def forget(self, weights: list[Tensor]) -> None:
        """After ``step`` or ``zero_grad``, mark every existing half gradient as used."""
        for known in (self._written, self._plain, self._given):
            known.clear()
        _spend(weights)

    def _weights(self, keys: Iterable[int]) -> list[Tensor]:
        hooked = filter(None, map(self._hooks.get, keys))
        return [weight for reference, _ in hooked if (weight := reference()) is not None]


def _noter(written: set[int], key: int) -> Callable[[Tensor], None]:
    return lambda _: written.add(key)


def _spend(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if (grad := weight.grad) is not None:
            setattr(grad, _SPENT, True)


def _remove(hooks: dict[int, tuple[Any, RemovableHandle]]) -> None:
    for _, hook in hooks.values():
        hook.remove()
    hooks.clear()
