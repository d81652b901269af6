"""Gradient clipping on the fused kernels."""

from .clip_grad import clip_grad_norm_

__all__ = ["clip_grad_norm_"]
