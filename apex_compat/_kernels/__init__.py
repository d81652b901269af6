"""Native kernels, each with a plain-torch definition that is its fallback and its reference."""

from .diagnostics import KernelCheck, backend_name, self_check
from .runtime.usage import Usage, reset_usage, usage

__all__ = ["KernelCheck", "Usage", "backend_name", "reset_usage", "self_check", "usage"]
