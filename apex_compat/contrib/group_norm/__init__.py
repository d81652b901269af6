"""GroupNorm with an optional SiLU."""

from apex_compat.contrib.group_norm.group_norm import GroupNorm

__all__ = ["GroupNorm"]
