"""The private torch name that tells what was removed. Importing this does not import torch."""

__all__ = ["only_raises"]


def only_raises(function: object) -> bool:
    """Whether this is one of the stubs that torch leaves in place of removed linear algebra."""
    return getattr(function, "__module__", None) == "torch._linalg_utils"
