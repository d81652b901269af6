"""The tensors of one parameter group that take part in a step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor

_grad, _layout = attrgetter("grad"), attrgetter("layout")


@dataclass
class Batch:
    """Parameters that have a gradient, with lists in the same order.

    Attributes:
        owners: the parameters as the group holds them, which are the keys of the state.
        params: what the rule updates: each owner, or else an fp32 copy of it.
        copies: where each result is also written, rounded. None where there is no such place.
        fresh: the rows whose state was created for this step.
        skip: if this flag is set, the step must change nothing.
        grad_factor: what the gradients must be multiplied by.
    """

    group: dict[str, Any]
    owners: list[Tensor]
    params: list[Tensor]
    grads: list[Tensor]
    copies: list[Tensor | None] | None
    states: list[dict[str, Any]] = field(default_factory=list)
    fresh: list[int] = field(default_factory=list)
    skip: Tensor | None = None
    grad_factor: float | Tensor = 1.0

    def state(self, key: str) -> list[Tensor]:
        return list(map(itemgetter(key), self.states))

    def rows(self, rows: Sequence[int]) -> "Batch":
        """A batch of only some rows."""
        if len(rows) == len(self.params):
            return self
        lists = {n: getattr(self, n) for n in ("owners", "params", "grads", "copies", "states")}
        chosen: dict[str, Any] = {
            name: values and [values[row] for row in rows] for name, values in lists.items()
        }
        fresh = set(self.fresh)
        return replace(self, **chosen, fresh=[i for i, row in enumerate(rows) if row in fresh])


def gather(groups: list[dict[str, Any]], grads: Any = None, outputs: Any = None) -> list[Batch]:
    """A batch for each group. ``grads`` and ``outputs`` are the step arguments of 2019."""
    given = zip(
        _by_group("grads", grads, groups), _by_group("output_params", outputs, groups), strict=True
    )
    return [_gather(group, *lists) for group, lists in zip(groups, given, strict=True)]


def gather_with(groups: list[dict[str, Any]], half_gradients: Mapping[int, Tensor]) -> list[Batch]:
    """`gather`, with some gradients given by the ``id`` of their parameter."""
    given = (list(map(half_gradients.get, map(id, group["params"]))) for group in groups)
    return [_gather(group, grads, None) for group, grads in zip(groups, given, strict=True)]


def _gather(group: dict[str, Any], given: list[Any] | None, copies: list[Any] | None) -> Batch:
    params = group["params"]
    if given is None:
        grads = list(map(_grad, params))
    elif NoneType not in set(map(type, given)):
        grads = given
    else:
        grads = [p.grad if grad is None else grad for p, grad in zip(params, given, strict=True)]
    batch = Batch(group, params, params, grads, copies)
    if NoneType in set(map(type, grads)):
        batch = batch.rows([row for row, grad in enumerate(grads) if grad is not None])
    if layouts := set(map(_layout, batch.grads)) - {torch.strided}:
        raise RuntimeError(
            f"Fused optimizers do not support sparse gradients, but one has {layouts.pop()}. Give "
            "that parameter to torch.optim.SparseAdam or SGD, or build its layer with sparse=False."
        )
    return batch


def _by_group(name: str, given: Iterable[Any] | None, groups: list[dict[str, Any]]) -> list[Any]:
    """One list or None per group, from a list of lists or from a flat list for the first group."""
    items = [] if given is None else list(given)
    if items and all(item is None or isinstance(item, Tensor) for item in items):
        items = [items]
    lists = [item if item is None else list(item) for item in items]
    if len(lists) > len(groups):
        raise ValueError(f"{name} has {len(lists)} lists, for {len(groups)} parameter groups.")
    for index, (tensors, group) in enumerate(zip(lists, groups, strict=False)):
        sizes = [param.numel() for param in group["params"]]
        if tensors is not None and (
            len(tensors) != len(sizes)
            or any(t is not None and t.numel() != n for t, n in zip(tensors, sizes, strict=True))
        ):
            found = [t if t is None else t.numel() for t in tensors]
            raise ValueError(
                f"{name} must match the parameters of group {index}, which have {sizes} elements, "
                f"but has {found}."
            )
    return lists + [None] * (len(groups) - len(lists))
