"""Values for the ops that only CUDA has, or whose CPU kernel would not do.

Each function takes the op's arguments as fp32 CPU tensors. It returns `SCRATCH` for an output that
only the op's own backward would read.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.autograd.graph import _engine_run_backward

from .. import ops_library

SCRATCH = torch.empty(0)

_library = torch.library.Library("virtual_gpu", "DEF")
ops_library().vgpu_seed.restype = ctypes.c_int64


def values_of(name):
    """Decorator: this function computes the aten op ``name`` or ``name.overload``."""
    packet, _, overload = name.partition(".")
    schema = getattr(getattr(torch.ops.aten, packet), overload or "default")._schema

    def define(function):
        _library.define(str(schema).removeprefix("aten::"))
        _library.impl(name, function, "CompositeExplicitAutograd")
        return function

    return define


def seed():
    """A number that follows from the state of CUDA's generator when this op was called."""
    return ops_library().vgpu_seed()


def dropout_factors(like, p, seed):
    """0 for each element that is dropped, and 1 / (1 - p) for the others."""
    generator = torch.Generator().manual_seed(seed)
    kept = torch.rand(like.shape, generator=generator) >= p
    return kept.to(like.dtype) / (1 - p if p < 1 else 1)


def gradients(function, inputs, grads):
    """The gradients of ``function(*inputs)``, given those of its results. None stands for zero."""

    def run():
        leaves = tuple(tensor.detach().requires_grad_() for tensor in inputs)
        pairs = zip(function(*leaves), grads, strict=False)
        total = sum((result * grad).sum() for result, grad in pairs if grad is not None)
        # Not torch.autograd.grad, which the code under test may be watching.
        found = _engine_run_backward(
            (total,), (torch.ones_like(total),), False, False, leaves, True, accumulate_grad=False
        )
        return [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]

    with ThreadPoolExecutor(1) as thread:  # autograd is turned off in this one
        return thread.submit(run).result()
