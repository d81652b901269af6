"""The fp32 master of each half weight, and carrying an edit of one over to the other.

A master belongs to its weight, so optimizers may come and go. Edits through ``.data`` move no
version counter, and comparing a weight with its master cannot tell which of them was edited. So
each pair has a fingerprint of the value that both last had:

    the weight's fingerprint differs from it             the weight was edited
    only that of the rounded master differs from it      the master was edited
"""

import contextlib
import copy
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from apex_compat._kernels import step as kernels
from apex_compat._kernels.lists import Inspected
from apex_compat._policy import HALF_DTYPES
from apex_compat._torch_private import version
from apex_compat._update.readback import Readback

_LINK = "_amp_weight"


@dataclass(eq=False)
class _Agreement:
    """A record of some weights from when each last equalled its rounded master.

    Attributes:
        versions: the masters' version counters.
        handed_out: whether the script has been given the masters since, and may have edited them.
        current: False once another optimizer has put one of these pairs in a record of its own.
    """

    fingerprints: Tensor
    versions: list[int]
    handed_out: bool = False
    current: bool = True


@dataclass(slots=True)
class _Pair:
    weight: "weakref.ref[Tensor]"
    master: Tensor
    dtype: torch.dtype
    agreement: _Agreement | None = None
    row: int = 0


#: By the ``id`` of the weight. An entry goes when its weight does.
_pairs: dict[int, _Pair] = {}


class _Link(weakref.ref):  # type: ignore[type-arg]
    """A master's weak reference to its weight. Copying or pickling both keeps them paired."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter([("weight", self())])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return OrderedDict(weight=copy.deepcopy(self(), memo))


def _pair(weight: Tensor, master: Tensor) -> None:
    key, forget = id(weight), _pairs.pop
    _pairs[key] = _Pair(weakref.ref(weight, lambda _: forget(key, None)), master, weight.dtype)
    vars(master)[_LINK] = _Link(weight)


def weight_behind(param: Tensor) -> Tensor:
    """The model's weight if ``param`` is a master, and otherwise ``param``."""
    link = vars(param).get(_LINK)
    weight = link["weight"] if isinstance(link, dict) else link and link()
    if weight is None:
        return param
    if isinstance(link, dict):
        _pair(weight, param)
    return weight  # type: ignore[no-any-return]


def master_of(weight: Tensor) -> Tensor:
    """The weight's master, made if need be. It starts from the rounded value, as apex's did."""
    with torch.inference_mode(False):
        if id(weight) not in _pairs:
            _pair(weight, weight.detach().float().requires_grad_())
        master = _pairs[id(weight)].master
        if master.shape != weight.shape:  # the weight was resized through .data
            master.grad, master.data = None, weight.detach().float()
        elif master.device != weight.device or master.stride() != weight.stride():
            grad, master.grad = master.grad, None
            master.data = torch.empty_like(weight, dtype=torch.float32).copy_(master.detach())
            master.grad = None if grad is None else grad.to(master.device)
    return master


def has_master(weight: Tensor) -> bool:
    return id(weight) in _pairs


def forget_master(weight: Tensor) -> None:
    del _pairs[id(weight)]


def masters_of(weights: Iterable[Tensor]) -> list[Tensor]:
    """The masters of weights that are known to have one."""
    return [_pairs[id(weight)].master for weight in weights]


@torch.no_grad()
def give_back_precision(weight: Tensor) -> None:
    """Give a weight that is no longer half the values of its master, unless it was edited."""
    pair = _pairs.get(id(weight))
    if pair is not None and weight.dtype not in HALF_DTYPES and pair.master.shape == weight.shape:
        values = pair.master.to(weight.device)
        unedited = values.to(pair.dtype).to(weight.dtype) == weight
        weight.copy_(torch.where(unedited, values.to(weight.dtype), weight))


def release(weight: Tensor) -> None:
    """End the pair of a weight that is no longer half. It gets the master's values and gradient."""
    if weight.dtype in HALF_DTYPES or id(weight) not in _pairs:
        return
    give_back_precision(weight)
    grad = _pairs.pop(id(weight)).master.grad
    fits = grad is not None and grad.shape == weight.shape
    weight.grad = grad.to(weight.device, weight.dtype) if grad is not None and fits else None


def show_master_edits(weight_ids: Iterable[int], look_anyway: bool = False) -> None:
    """Before these weights are used, write any edits of their masters to them."""
    pairs = list(filter(None, map(_pairs.get, weight_ids)))
    if pairs and (look_anyway or _may_be_edited(pairs)):
        weights = [weight for pair in pairs if (weight := pair.weight()) is not None]
        Pairs([weight for weight in weights if weight.dtype in HALF_DTYPES]).show_master_edits()


def _may_be_edited(pairs: Iterable[_Pair]) -> bool:
    for pair in pairs:
        agreed = pair.agreement
        if agreed and (agreed.handed_out or agreed.versions[pair.row] != version(pair.master)):
            return True
    return False


class Pairs:
    """Some half weights and their masters. No write to a weight moves its version counter."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights, self.masters = weights, list(map(master_of, weights))
        self._agreed = self._gather()

    def hand_out(self) -> None:
        """Note that the script may be about to edit the masters."""
        self._agreement().handed_out = True

    def adopt_weight_edits(self, flags: Tensor | None = None) -> list[int]:
        """Where a weight was edited, make its master round to it. Returns the values of ``flags``.

        One host read fetches both the flags and the fingerprints. Without ``flags``, a GPU compares
        the fingerprints on the device, and the host does not wait.
        """
        if not self.weights:
            return [] if flags is None else Readback(flags, wait=True).values()
        weights, rows = Inspected(self.weights), len(self.weights)
        before, now = self._agreement().fingerprints, kernels.fingerprint(weights)
        if flags is None:
            values, unedited = [], now.is_cpu and torch.equal(before, now)
        else:
            values = Readback(torch.cat([before, now, flags.to(now.device)]), wait=True).values()
            unedited = values[:rows] == values[rows : 2 * rows]
        if not unedited:
            kernels.adopt_edits(weights, self.masters, before, now)
            before.copy_(now)
        return values[2 * rows :]

    @contextlib.contextmanager
    def edits_adopted_if_used(self) -> Iterator[None]:
        """`adopt_weight_edits`, undone afterwards for each master that the block did not change."""
        before = self._agreement().fingerprints.clone()
        rows = (kernels.fingerprint(self.weights) != before).nonzero().flatten().tolist()
        unedited = [self.masters[row].detach().clone() for row in rows]
        self.adopt_weight_edits()
        adopted = [self.masters[row].detach().clone() for row in rows]
        yield
        for row, old, new in zip(rows, unedited, adopted, strict=True):
            if torch.equal(self.masters[row], new):
                self.masters[row].data.copy_(old)
                self._agreement().fingerprints[row] = before[row]

    def show_master_edits(self) -> None:
        """Where only a master was edited, round it into its weight."""
        if self.weights:
            before, rounded = self._agreement().fingerprints, _rounded(self.weights, self.masters)
            unedited = kernels.fingerprint(self.weights) == before
            now = torch.where(unedited, kernels.fingerprint(rounded), before)
            kernels.adopt_edits(rounded, self.weights, before, now)
            self._agree(now)

    def write_weights(self, done: Collection[int] = ()) -> None:
        """Round the masters into the weights. ``done`` has the ids of those already rounded."""
        if done:
            rest = [master for master in self.masters if id(master) not in done]
            kernels.round_into(list(map(weight_behind, rest)), rest)
            self._agree(kernels.fingerprint(self.weights))
        elif self.weights:
            self._agree(kernels.round_into(self.weights, self.masters))

    @torch.no_grad()
    def load(self, saved: Sequence[Tensor]) -> None:
        """Take saved masters. Weights that differ from them at the next step count as edited.

        So the model may be loaded before or after the optimizer, or be given other weights.
        """
        for master, values in zip(self.masters, saved, strict=True):
            master.copy_(values)
        self._agree(kernels.fingerprint(_rounded(self.weights, self.masters)))

    def _agree(self, fingerprints: Tensor) -> None:
        agreed = self._agreement()
        agreed.fingerprints.copy_(fingerprints)  # in place, since a CUDA graph may hold them
        agreed.versions, agreed.handed_out = list(map(version, self.masters)), False

    def _agreement(self) -> _Agreement:
        if not self._agreed.current:
            self._agreed = self._gather()
        return self._agreed

    @torch.inference_mode(False)
    def _gather(self) -> _Agreement:
        """Put these pairs in one `_Agreement`. Another optimizer's may hold some of them."""
        pairs = [_pairs[id(weight)] for weight in self.weights]
        device = self.weights[0].device if pairs else torch.device("cpu")
        sources: dict[_Agreement | None, list[int]] = defaultdict(list)
        for row, pair in enumerate(pairs):
            sources[pair.agreement].append(row)
        if len(sources) == 1 and (only := pairs[0].agreement) is not None:
            same = [pair.row for pair in pairs] == list(range(len(only.versions)))
            if same and only.fingerprints.device == device:
                return only
        fingerprints = torch.empty(len(pairs), dtype=torch.int32, device=device)
        agreed = _Agreement(fingerprints, list(map(version, self.masters)))
        for source, rows in sources.items():
            if source is None:
                new = ([tensors[row] for row in rows] for tensors in (self.weights, self.masters))
                fingerprints[rows] = kernels.fingerprint(_rounded(*new)).to(device)
                continue
            fingerprints[rows] = source.fingerprints[[pairs[row].row for row in rows]].to(device)
            agreed.handed_out |= _may_be_edited(pairs[row] for row in rows)
            source.current = False
        for row, pair in enumerate(pairs):
            pair.agreement, pair.row = agreed, row
        return agreed


def _rounded(weights: Sequence[Tensor], masters: Sequence[Tensor]) -> list[Tensor]:
    rounded = list(map(torch.empty_like, weights))
    kernels.copy(masters, rounded)
    return rounded
