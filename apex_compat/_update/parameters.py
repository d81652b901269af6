"""An optimizer's parameters: putting masters in their place, and keeping both in step."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from apex_compat import _torch_private
from apex_compat._kernels import step as kernels
from apex_compat._policy import HALF_DTYPES
from apex_compat._update import masters as pairs
from apex_compat._update.buffers import GradientBuffers
from apex_compat._update.readback import host_bytes
from apex_compat._update.shortcut import Shortcut


def flat_params(optimizer: Any) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


@dataclass
class _OnDevice:
    """The pairs on one device, with the weights' fingerprints as of our last look or write."""

    weights: list[Tensor]
    masters: list[Tensor]
    fingerprints: Tensor | None = None


class Parameters:
    """What one optimizer updates.

    Edits of the half weights are found by fingerprint, because those made through ``.data`` move
    no version counter, and comparing a weight with its master cannot tell which one was edited.

    Attributes:
        holders: the optimizer and the wrappers around it, innermost first.
        weights, masters: the half weights that have a master, and those masters.
        own: the parameters that the optimizer updates directly.
        model_weights: each weight by the ``id`` of its master.
        exposed: whether masters may have been edited where no version counter shows it.
    """

    def __init__(self, use_masters: bool) -> None:
        self.use_masters = use_masters
        self.holders: list[Any] = []
        self.ready = False
        self.exposed = False
        self.weights: list[Tensor] = []
        self.masters: list[Tensor] = []
        self.own: list[Tensor] = []
        self.model_weights: dict[int, Tensor] = {}
        self.buffers = GradientBuffers()
        self.shortcut = Shortcut(self.rebuild)
        self._frozen: list[Tensor] = []
        self._devices: list[_OnDevice] = []
        self._ids: list[int] = []
        self._addresses: list[int] = []
        self._master_versions: list[int] = []

    def refresh(self) -> None:
        """Adopt whatever was added, unfrozen, moved or recast since the last call."""
        moved = self._addresses != list(map(Tensor.data_ptr, self.weights))
        if not self.ready or moved or self.regrouped():
            self.rebuild()

    def regrouped(self) -> bool:
        """Whether parameters were added, removed or unfrozen."""
        same = self._ids == list(map(id, flat_params(self.holders[-1])))
        return not same or any(param.requires_grad for param in self._frozen)

    def rebuild(self, also: Collection[int] = ()) -> None:
        """Put the right tensor in each slot. ``also`` has ids of frozen weights to pair too."""
        self.shortcut.suspend()
        for holder in self.holders:
            for group in holder.param_groups:
                slots = group["params"]  # edited in place, since LBFGS and wrappers share the list
                for index, param in enumerate(slots):
                    if (wanted := self._stand_in(param, also)) is not param:
                        slots[index] = wanted
                        self._move_state(param, wanted)
        params = list({id(param): param for param in flat_params(self.holders[-1])}.values())
        self.model_weights = {
            id(param): weight
            for param in params
            if (weight := pairs.weight_behind(param)) is not param
        }
        self.masters = [param for param in params if id(param) in self.model_weights]
        self.weights = list(self.model_weights.values())
        self.own = [param for param in params if id(param) not in self.model_weights]
        self._frozen = [p for p in self.own if self.use_masters and p.dtype in HALF_DTYPES]
        by_device: dict[torch.device, _OnDevice] = defaultdict(lambda: _OnDevice([], []))
        for weight, master in zip(self.weights, self.masters, strict=True):
            by_device[weight.device].weights.append(weight)
            by_device[weight.device].masters.append(master)
        self._devices, self.buffers = list(by_device.values()), GradientBuffers()
        self._ids = list(map(id, flat_params(self.holders[-1])))
        self._addresses, self.ready = list(map(Tensor.data_ptr, self.weights)), True
        self.pull()
        self._master_versions = self._current_versions()

    def half_weights(self) -> list[Tensor]:
        """The weights that have a master or may get one, without making any."""
        if self.ready or not self.use_masters:
            return self.weights
        return list(map(pairs.weight_behind, flat_params(self.holders[-1])))

    def add_group(self, add: Callable[[], object]) -> None:
        """Run the optimizer's ``add_param_group``, which cannot see the weights behind masters."""
        self.refresh()
        groups = self.holders[-1].param_groups
        add()
        taken = set(map(id, self.weights))
        if any(id(param) in taken for param in groups[-1]["params"]):
            groups.pop()
            raise ValueError(
                "Some parameters appear in more than one parameter group. Add only those that the "
                "optimizer does not have yet."
            )
        self.rebuild()

    def pull(self) -> None:
        """Carry edits of the half weights into the masters."""
        for part in self._devices:
            now = kernels.fingerprint(part.weights)
            before = ~now if part.fingerprints is None else part.fingerprints
            if not now.is_cpu or host_bytes(now) != host_bytes(before):  # a GPU decides by itself
                kernels.adopt_edits(part.weights, part.masters, before, now)
            part.fingerprints = now

    def push(self) -> None:
        """Round the masters into the half weights."""
        if self.masters:
            kernels.copy(self.masters, self.weights)
            self.note_written()

    def note_written(self) -> None:
        """Record that weights and masters agree."""
        for part in self._devices:
            part.fingerprints = kernels.fingerprint(part.weights)
        self._master_versions, self.exposed = self._current_versions(), False

    def try_shortcut(self) -> None:
        """After a fused step, whose master gradients have been dropped."""
        if self.shortcut.begin(self.masters):
            self.buffers.release()

    def leave_shortcut(self) -> None:
        """Bring the masters up to date before using them, until the next fused step."""
        if self.shortcut.active:
            self.rebuild()

    def take_model_edits(self) -> None:
        """`pull`, without making it look as if the masters had been edited."""
        self.leave_shortcut()
        edited = self.masters_edited()
        self.pull()
        if not edited:
            self._master_versions = self._current_versions()

    def masters_edited(self) -> bool:
        return self._master_versions != self._current_versions()

    def update_model(self) -> None:
        """Before a forward pass: let the model see edits of the masters."""
        if self.shortcut.active or not self.masters:
            return
        edited = self.masters_edited()
        if not (edited or self.exposed):
            return
        self.refresh()
        self.pull()
        # If they were only looked at, nothing changes, and graphs that saved a weight stay valid.
        kernels.copy(self.masters, self.weights if edited else [w.data for w in self.weights])
        self.note_written()

    def load_masters(self, masters: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        """Take saved values, each on condition that it still rounds to its weight when next used.

        So the model may be loaded before or after the optimizer, or be given other weights.
        """
        with torch.no_grad():
            for master, values in zip(masters, saved, strict=True):
                master.copy_(values)
        for part in self._devices:
            part.fingerprints = None
        self._master_versions, self.exposed = self._current_versions(), False

    def _stand_in(self, param: Tensor, also: Collection[int]) -> Tensor:
        weight = pairs.weight_behind(param)
        pairs.release(weight)
        if not self.use_masters or weight.dtype not in HALF_DTYPES or is_lazy(weight):
            return weight
        trained = weight.requires_grad or weight is not param or id(weight) in also
        return pairs.master_of(weight) if trained else weight

    def _move_state(self, old: Tensor, new: Tensor) -> None:
        for holder in self.holders:
            states = getattr(holder, "state", None)
            if isinstance(states, dict) and old in states:
                states[new] = states.pop(old)
                cast_state(states[new], new.dtype)

    def _current_versions(self) -> list[int]:
        return list(map(_torch_private.version, self.masters))


def cast_state(state: Any, dtype: torch.dtype) -> None:
    """Give one parameter's optimizer state that parameter's dtype, as torch does on loading."""
    if isinstance(state, dict):
        for key, value in state.items():
            if key != "step" and isinstance(value, Tensor) and value.is_floating_point():
                state[key] = value.to(dtype)
