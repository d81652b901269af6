"""torch's FFT functions of before 1.8, which held complex numbers as pairs of real ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["fft", "ifft", "irfft", "rfft"]


def fft(input: Tensor, signal_ndim: int, normalized: bool = False) -> Tensor:
    dims, norm = tuple(range(-signal_ndim, 0)), "ortho" if normalized else None
    return torch.view_as_real(torch.fft.fftn(torch.complex(*input.unbind(-1)), dim=dims, norm=norm))


def ifft(input: Tensor, signal_ndim: int, normalized: bool = False) -> Tensor:
    dims, norm = tuple(range(-signal_ndim, 0)), "ortho" if normalized else None
    signal = torch.fft.ifftn(torch.complex(*input.unbind(-1)), dim=dims, norm=norm)
    return torch.view_as_real(signal)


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
