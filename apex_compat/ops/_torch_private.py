"""The private names of torch and torchvision that only the stand-ins use."""

import importlib
from typing import Any

import torch


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def torchvision_operator(name: str) -> Any:
    """One of torchvision's compiled operators. torchvision is imported only now.

    The backward halves, ``_roi_align_backward`` and ``_roi_pool_backward``, are private. The public
    way to them would run the forward pass a second time.
    """
    try:
        torchvision = importlib.import_module("torchvision")
    except ImportError as error:
        raise ImportError(
            f"The stand-in for maskrcnn-benchmark's _C takes {name} from torchvision, which cannot "
            f"be imported ({error}). Install the torchvision that matches your torch."
        ) from error
    if not hasattr(torch.ops.torchvision, name):
        raise RuntimeError(
            f"torchvision {torchvision.__version__} has no operator {name}. Install the "
            f"torchvision that was built for torch {torch.__version__}."
        )
    return getattr(torch.ops.torchvision, name)
