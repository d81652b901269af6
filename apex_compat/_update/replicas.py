"""Knowing whether a backward pass will be averaged across ranks.

Data-parallel wrappers reduce what is in the model's ``.grad``, and amp moves gradients out of
there after each pass. So after passes under ``no_sync`` it must put them back.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from apex_compat import _patches

_HOOK = "data-parallel wrappers"
_wrappers: "weakref.WeakKeyDictionary[nn.Module, set[int] | None]" = weakref.WeakKeyDictionary()


def watch_for_wrappers() -> None:
    """Wrappers are built after ``initialize``, so we note them as they take in their module."""
    if not _patches.applied(_HOOK):
        handle = nn.modules.module.register_module_module_registration_hook(_on_registration)
        _patches.remember(_HOOK, handle.remove)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module":
        note_wrapper(parent)


def note_wrapper(wrapper: nn.Module) -> None:
    if distributed():
        _wrappers[wrapper] = None


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_reducing_wrapper(module: nn.Module) -> bool:
    return hasattr(module, "require_backward_grad_sync")


def wrappers_around(*lists: list[torch.Tensor]) -> list[nn.Module]:
    """The wrappers that reduce the gradient of any of these model parameters."""
    found = []
    for wrapper, ids in list(_wrappers.items()) if _wrappers else ():
        if is_reducing_wrapper(wrapper):
            if ids is None:
                ids = _wrappers[wrapper] = set(map(id, wrapper.parameters()))
            if any(not ids.isdisjoint(map(id, params)) for params in lists):
                found.append(wrapper)
    return found


def will_reduce(wrapper: Any) -> bool:
    """torch's wrapper decided this in ``forward``; ours decides it during backward."""
    return bool(getattr(wrapper, "require_forward_param_sync", wrapper.require_backward_grad_sync))


def writes_into_gradients(wrapper: nn.Module) -> bool:
    """Whether its next reduction overwrites the memory of the current gradients."""
    names = ("gradient_as_bucket_view", "retain_allreduce_buffers")
    return any(getattr(wrapper, name, False) for name in names)
