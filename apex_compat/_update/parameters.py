"""An optimizer's parameters, with masters put in the place of the half weights."""

from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from apex_compat._kernels.lists.layouts import layout_check
from apex_compat._policy import HALF_DTYPES
from apex_compat._update import masters, replicas
from apex_compat._update.gradients import any_gradient
from apex_compat._update.plain import PlainGradients


def flat_params(optimizer: Any) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


class Parameters:
    """What one optimizer updates. Masters are made at the first `refresh`, as late as in apex.

    Attributes:
        optimizers: the optimizer and the wrappers around it, innermost first.
        wrapped: whether a wrapper has methods that amp does not see, which may edit masters.
        has_frozen: whether a half weight has no master, and would get one if it were unfrozen.
        pairs: the half weights that have a master, and those masters.
        unmastered: the parameters that the optimizer updates directly.
        model_weights: each half weight by the ``id`` of its master.
        plain: tells which half gradients came from a ``backward()`` outside ``scale_loss``.
    """

    def __init__(self) -> None:
        self.use_masters = False
        self.optimizers: list[Any] = []
        self.wrapped = self.has_frozen = False
        self.pairs = masters.Pairs([])
        self.unmastered: list[Tensor] = []
        self.model_weights: dict[int, Tensor] = {}
        self.plain = PlainGradients()
        self._ids: list[int] | None = None
        self._same_layouts: Callable[[], bool] = lambda: True

    @property
    def made(self) -> bool:
        """Whether the masters have been put in."""
        return self._ids is not None

    def add_optimizers(self, chain: list[Any]) -> None:
        """Add those that are not in ``optimizers`` yet."""
        self.optimizers += [new for new in chain if id(new) not in map(id, self.optimizers)]

    def held(self) -> list[Tensor]:
        return flat_params(self.optimizers[-1])

    def in_model(self) -> list[Tensor]:
        """The tensors whose ``.grad`` a backward pass writes."""
        return self.pairs.weights + self.unmastered

    def has_gradients(self) -> bool:
        return any_gradient(self.pairs.weights) or any_gradient(self.unmastered)

    def unclaimed(
        self, claimed: set[int] | None
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The weights, masters and unmastered parameters that are not in ``claimed``. Adds them."""
        if claimed is None:
            return self.pairs.weights, self.pairs.masters, self.unmastered
        weights = [weight for weight in self.pairs.weights if id(weight) not in claimed]
        unmastered = [param for param in self.unmastered if id(param) not in claimed]
        claimed.update(map(id, weights + unmastered))
        return weights, masters.masters_of(weights), unmastered

    def set_up(self, use_masters: bool) -> None:
        """Call when amp takes the optimizer on, or its model has been cast again."""
        self.use_masters = use_masters
        if self.made:
            self.rebuild()
        elif use_masters:
            self.plain.watch(map(masters.weight_behind, self.held()))

    def refresh(self, layouts: bool = True) -> None:
        """Rebuild if parameters were added or, with ``layouts``, unfrozen, moved or recast."""
        if self._ids != list(map(id, self.held())) or (layouts and not self._same_layouts()):
            self.rebuild()

    def rebuild(self, once_trained: Collection[int] = ()) -> None:
        """``once_trained`` has the ids of frozen weights that need a master too."""
        if self.use_masters:
            replicas.refuse_sharding(list(map(masters.weight_behind, self.held())))
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                self._fill(group["params"], once_trained)
        held = self.held()
        behind = {id(param): (param, masters.weight_behind(param)) for param in held}
        self.model_weights = {key: w for key, (param, w) in behind.items() if w is not param}
        self.unmastered = [param for param, weight in behind.values() if weight is param]
        self.has_frozen = any(param.dtype in HALF_DTYPES for param in self.unmastered)
        self.pairs = masters.Pairs(list(self.model_weights.values()))
        self.plain.watch(self.pairs.weights)
        self._ids = list(map(id, held))
        self._same_layouts = layout_check(self.in_model() if self.use_masters else [])

    def take_masters_out(self) -> None:
        """Undo the first `rebuild`, whose masters were all new. Their state stays in fp32."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["params"][:] = map(masters.weight_behind, group["params"])
        for master, weight in zip(self.pairs.masters, self.pairs.weights, strict=True):
            self._move_state(master, weight, master.dtype)
            masters.forget_master(weight)
        self.pairs, self.model_weights, self._ids = masters.Pairs([]), {}, None

    def add_group(self, add: Callable[[], object]) -> None:
        """Run the optimizer's ``add_param_group``, which cannot see the weights behind masters."""
        if not self.made:
            self.rebuild()
        groups, taken = self.optimizers[-1].param_groups, set(map(id, self.held()))
        add()
        self._fill(groups[-1]["params"])
        if not taken.isdisjoint(map(id, groups[-1]["params"])):
            groups.pop()
            raise ValueError(
                "Some parameters appear in more than one parameter group. Add only those that the "
                "optimizer does not have yet."
            )

    def _fill(self, slots: list[Tensor], once_trained: Collection[int] = ()) -> None:
        """Swap weights and masters as needed, in place, since LBFGS and wrappers share the list."""
        for index, param in enumerate(slots):
            wanted = weight = masters.weight_behind(param)
            masters.release(weight)
            trained = weight.requires_grad or weight is not param or id(weight) in once_trained
            if self.use_masters and trained and weight.dtype in HALF_DTYPES and not is_lazy(weight):
                wanted = masters.master_of(weight)
            if wanted is not param:
                slots[index] = wanted
                self._move_state(param, wanted, wanted.dtype)

    def _move_state(self, old: Tensor, new: Tensor, dtype: torch.dtype) -> None:
        for optimizer in self.optimizers:
            states = getattr(optimizer, "state", None)
            if isinstance(states, dict) and old in states:
                states[new] = states.pop(old)
                cast_state(states[new], dtype)


def cast_state(state: Any, dtype: torch.dtype) -> None:
    """Give one parameter's optimizer state that parameter's dtype, as torch does on loading."""
    if isinstance(state, dict):
        for key, value in state.items():
            if key != "step" and isinstance(value, Tensor) and value.is_floating_point():
                state[key] = value.to(dtype)
