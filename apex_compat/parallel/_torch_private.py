"""The private torch names that only this package uses."""

from typing import Any

import torch

__all__ = ["current_node"]

#: The autograd node that this thread is evaluating, or None.
current_node: Any = getattr(torch._C, "_current_autograd_node", None)
