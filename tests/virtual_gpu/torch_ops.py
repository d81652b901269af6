"""Connects the CUDA ops of torch and torchvision to the code that computes their values."""

import ctypes

import torch
import wrapt

from . import INSTANT, ops_library


def install():
    torch.backends.cuda.enable_cudnn_sdp(False)
    if not INSTANT:
        from .values import attention, others, recurrent  # noqa: F401  (importing defines them)

        _wrap(b"aten")
        wrapt.register_post_import_hook(lambda _: _wrap(b"torchvision"), "torchvision")


def _wrap(namespace):
    ops_library().vgpu_wrap_kernels(ctypes.c_char_p(namespace))
