"""The private torch names that only the kernels use."""

import torch

__all__ = ["stored_values"]


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """A view of the values of a sparse tensor, even of one that is not coalesced."""
    return sparse._values() if sparse.is_sparse else sparse.values()
