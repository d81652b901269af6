"""Casting a module's weights in place, and showing them as fp32 in its state dict."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from apex_compat import _torch_private
from apex_compat._forward import copies
from apex_compat._policy import HALF_DTYPES


def own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its floating parameters and buffers, without its children's."""
    named = itertools.chain(
        module.named_parameters(recurse=False, remove_duplicate=False),
        module.named_buffers(recurse=False, remove_duplicate=False),
    )
    return ((name, tensor) for name, tensor in named if tensor.is_floating_point())


def is_affine_batchnorm(module: nn.Module) -> bool:
    return isinstance(module, _torch_private.BatchNorm) and module.affine is True


def cast_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast its own tensors and their gradients. Parameters keep their identity."""
    for name, tensor in list(own_tensors(module)):
        if tensor.dtype == dtype:
            continue
        if isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
            grad, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.to(dtype)
            tensor.grad = None if grad is None else grad.detach().to(dtype)
        else:
            setattr(module, name, tensor.to(dtype))
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def fp32_state_dict(module: nn.Module, entries: dict[str, Any], prefix: str, _: Any) -> None:
    """A state dict hook, so that checkpoints load into plain fp32 models. Pickles refer to it."""
    for name, tensor in own_tensors(module):
        entry = entries.get(prefix + name)
        # With keep_vars=True the caller, often a tracer, is asking for the very tensor.
        if isinstance(entry, torch.Tensor) and entry.dtype in HALF_DTYPES and entry is not tensor:
            entries[prefix + name] = entry.float()
            copies.note_state_dict_entry(tensor, entries[prefix + name])


def show_as_fp32(module: nn.Module, enabled: bool) -> None:
    _torch_private.set_state_dict_hook(module, fp32_state_dict, enabled)
