"""Warning when a script keeps a running average in a copy of a half model.

Half weights round small updates away, and writes to ``state_dict()`` reach only copies. A frozen
teacher or a snapshot is fine, so the warning comes only when the script goes on editing the copy.
"""

import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from apex_compat._patches import MODELS
from apex_compat._policy import HALF_DTYPES
from apex_compat._torch_private import version

#: After this many edits of the copy, or loops over its parameters, it counts as an average.
_REPEATED = 20
_FIX = "Keep the average in a model that was copied before amp.initialize, which stays in fp32."


class _Watch:
    """Follows one weight of a copy, until a backward pass shows that the copy is trained."""

    def __init__(self) -> None:
        self.weight: torch.Tensor | None = None
        self.version = self.edits = 0
        self.entry: tuple[torch.Tensor, torch.Tensor] | None = None

    def start(self, model: nn.Module) -> None:
        """Choose the weight. While the model is being copied, its children may not exist yet."""
        params = (p for module in model.modules() for p in _own_half_weights(module))
        self.weight = min(params, key=lambda p: (not p.requires_grad, p.numel()), default=None)
        if self.weight is not None:
            self.version = version(self.weight)
            if self.weight.requires_grad:
                key = weakref.ref(model)
                self.weight.register_post_accumulate_grad_hook(lambda _: _stop(key()))

    def problem(self) -> str | None:
        if self.weight is None:
            return None
        writes, self.version = version(self.weight) - self.version, version(self.weight)
        entry, self.entry = self.entry, None
        if entry is not None and not writes and not torch.equal(*entry):
            return (
                "the script writes into the state_dict() of a copy of a half model. Those tensors "
                "are fp32 copies, as in apex, so the model does not change."
            )
        self.edits = 0 if writes == 1 else self.edits + writes  # one write is a load_state_dict
        if self.edits >= _REPEATED:
            return (
                f"a copy of a half model is edited again and again, as a running average is. Its "
                f"weights are {self.weight.dtype}, in which small updates round away."
            )
        return None


_watched: "weakref.WeakKeyDictionary[nn.Module, _Watch]" = weakref.WeakKeyDictionary()


def watch(model: nn.Module) -> None:
    _watched[model] = _Watch()
    # An edit through .data may round away and leave no trace, so walks over the weights count too.
    MODELS.replace(nn.Module, "named_parameters", lambda _: _named_parameters)


def before_call(model: nn.Module) -> None:
    if _watched and (watched := _started(model)) is not None:
        _judge(model, watched)


def note_state_dict_entry(weight: torch.Tensor, entry: torch.Tensor) -> None:
    for model in list(_watched) if _watched else ():
        if (watched := _started(model)) is not None and watched.weight is weight:
            if watched.entry is not None:
                _judge(model, watched)
            watched.entry = (entry, entry.clone())


def _judge(model: nn.Module, watched: _Watch) -> None:
    if (problem := watched.problem()) is not None:
        _watched.clear()
        warnings.warn(f"apex_compat: {problem} {_FIX}", stacklevel=2)


def _started(model: nn.Module) -> _Watch | None:
    watched = _watched.get(model)
    if watched is not None and watched.weight is None:
        watched.start(model)
    return watched


def _stop(model: nn.Module | None) -> None:
    if model is not None:
        _watched.pop(model, None)


def _own_half_weights(module: nn.Module) -> list[torch.Tensor]:
    return [p for _, p in _torchs_own(module, recurse=False) if p.dtype in HALF_DTYPES]


_torchs_own = nn.Module.named_parameters


def _named_parameters(self: nn.Module, *args: Any, **kwargs: Any) -> Iterator[Any]:
    named = _torchs_own(self, *args, **kwargs)
    if torch.compiler.is_compiling() or not _watched or self not in _watched:
        return named
    frame = sys._getframe(1)
    frame = frame.f_back or frame if frame.f_code.co_name == "parameters" else frame
    if frame.f_globals.get("__name__", "").startswith(("torch.", "apex_compat.")):
        return named
    return _counted(self, named)


def _counted(model: nn.Module, named: Iterator[Any]) -> Iterator[Any]:
    """``next(model.parameters())`` only asks for the device, so that does not count."""
    for index, item in enumerate(named):
        yield item
        if index == 0 and (watched := _started(model)) is not None:
            watched.edits += 1
