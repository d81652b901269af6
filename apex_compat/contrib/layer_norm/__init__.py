"""LayerNorm over the last dimension."""

from apex_compat.contrib.layer_norm.layer_norm import FastLayerNorm

__all__ = ["FastLayerNorm"]
