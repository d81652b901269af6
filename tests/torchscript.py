"""TorchScript's entry points. torch 2.16 keeps them only under private names."""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
