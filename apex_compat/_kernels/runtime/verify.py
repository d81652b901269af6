"""Comparing a native kernel with its torch definition."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .backend import Backend
from .settings import KernelError

#: Room for a different order of summation, and for 16 bits rounding the other way.
_TOLERANCE = {
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
    torch.float32: 2e-5,
    torch.float64: 1e-11,
}


def verify(kernel: Any, backend: Backend) -> None:
    """Raise `KernelError` unless results and arguments come out as the definition leaves them."""
    if backend.device.type == "cuda":
        # A new thread starts on GPU 0, where each rank of a job would otherwise open a context.
        torch.cuda.set_device(backend.device)
    ours, theirs = kernel.samples(backend.device), kernel.samples(backend.device)
    for args, same_args in zip(ours, theirs, strict=True):
        actual = tensors_in((kernel.native(backend, *args), args))
        expected = tensors_in((kernel.definition(*same_args), same_args))
        for got, wanted in zip(actual, expected, strict=True):
            if not agree(got, wanted):
                raise KernelError(
                    f"{kernel.name} on {backend.name} differs from its torch definition in a "
                    f"{wanted.dtype} tensor of shape {list(wanted.shape)}"
                )


def agree(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Whether two tensors are equal within their dtype's rounding, at the scale of their values."""
    if got.dtype != wanted.dtype or got.shape != wanted.shape:
        return False
    if not wanted.is_floating_point() or wanted.numel() == 0:
        return torch.equal(got, wanted)
    tolerance = _TOLERANCE[wanted.dtype]
    got, wanted = got.cpu().double(), wanted.cpu().double()
    typical = float(wanted.nan_to_num(0.0, 0.0, 0.0).abs().mean())
    return torch.allclose(got, wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
