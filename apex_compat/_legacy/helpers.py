"""Removed helpers of torch and torchvision that have no exact successor."""

import importlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

__all__ = ["irfft", "model_urls", "rfft", "zero_gradients"]


def rfft(
    input: Tensor, signal_ndim: int, normalized: bool = False, onesided: bool = True
) -> Tensor:
    """The last dimension of the result holds the real and the imaginary part."""
    transform = torch.fft.rfftn if onesided else torch.fft.fftn
    dims = tuple(range(-signal_ndim, 0))
    return torch.view_as_real(transform(input, dim=dims, norm="ortho" if normalized else None))


def irfft(
    input: Tensor,
    signal_ndim: int,
    normalized: bool = False,
    onesided: bool = True,
    signal_sizes: Sequence[int] = (),
) -> Tensor:
    """Without ``signal_sizes``, a one-sided spectrum is taken to be that of an odd length."""
    spectrum = torch.complex(*input.unbind(-1))
    *leading, last = spectrum.shape[-signal_ndim:]
    sizes = signal_sizes or (*leading, 2 * last - 1 if onesided else last)
    return torch.fft.irfftn(spectrum, tuple(sizes), norm="ortho" if normalized else None)


def zero_gradients(x: object) -> None:
    if isinstance(x, Tensor):
        if x.grad is not None:
            x.grad.detach_().zero_()
    elif isinstance(x, Iterable):
        for item in x:
            zero_gradients(item)


def model_urls(family: str) -> dict[str, str]:
    """Where the original ImageNet weights of each model of ``torchvision.models.family`` are."""
    models = importlib.import_module("torchvision.models")
    exported = importlib.import_module(f"torchvision.models.{family}").__all__
    names = models.list_models(include=exported)
    return {name: models.get_model_weights(name).IMAGENET1K_V1.url for name in names}
