"""Fourier transforms on pairs of real numbers."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from apex_compat._legacy.cures import INCURABLE
from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.restored import fourier
from apex_compat._legacy.targets import Function


def fft_function(hooks: Hooks, announce: Callable[[], None]) -> None:
    class CallableModule(ModuleType):
        def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
            announce()
            return fourier.fft(*args, **kwargs)

    hooks.callback(setattr, torch.fft, "__class__", type(torch.fft))
    torch.fft.__class__ = CallableModule


def real_stft(stft: Function, *args: Any, **kwargs: Any) -> Tensor:
    """``Tensor.stft`` passes on ``return_complex=None``."""
    return torch.view_as_real(stft(*args, **{**kwargs, "return_complex": True}))


def real_istft(istft: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not input.is_floating_point() or input.shape[-1:] != (2,):
        return INCURABLE
    return istft(torch.complex(*input.unbind(-1)), *args, **kwargs)
