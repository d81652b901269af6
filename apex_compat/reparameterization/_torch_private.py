"""The private torch names that only this package uses."""

from typing import Any

from torch import nn

__all__ = ["forward_pre_hooks"]


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's own table of hooks. torch has no public way to list them."""
    return module._forward_pre_hooks
