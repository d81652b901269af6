"""Norms and linear combinations of lists of tensors, accumulated in fp32."""

from collections.abc import Sequence
from ctypes import c_float, c_int32
from typing import Any

import torch
from torch import Tensor

from .lists import Fold, ListKernel, Rule
from .runtime import Family, Pointer, Scalar, struct

__all__ = ["AXPBY", "TRUST_RATIO", "max_norms", "squared_norms"]

FAMILY = Family("vectors")


def squared_norms(tensors: Sequence[Tensor], factor: float | Tensor = 1.0) -> Tensor:
    """The sum of squares of each ``tensor * factor``, on the device of the first."""
    return SUM_SQUARES.apply(tensors, factor=factor).view(-1)


def max_norms(tensors: Sequence[Tensor]) -> Tensor:
    """The largest magnitude in each tensor, on the device of the first."""
    return MAX_NORM.apply(tensors).view(-1)


def _axpby(r: Any, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    probe = torch.zeros_like(x)
    for checked, values in ((r.check_x, x), (r.check_y, y)):
        if checked:
            probe += values - values
    return {"out": r.a * x + r.b * y, "probe": probe}


def _trust_ratio(r: Any, grad: Tensor, param: Tensor | None) -> dict[str, Tensor]:
    param_norm, grad_norm = r.norms[r.index]
    rate = r.trust * param_norm / (grad_norm + param_norm * r.decay + r.eps)
    if r.clip:
        rate = (rate / r.lr).clamp(max=1)
    adapted = (grad if param is None else grad + r.decay * param) * rate
    return {"grad": torch.where((param_norm != 0) & (grad_norm != 0), adapted, grad)}


def _example_trust(rows: int, device: torch.device) -> dict[str, Any]:
    norms = torch.arange(1, 2 * rows + 1, dtype=torch.float32, device=device).view(rows, 2) % 7
    return {"norms": norms, "lr": 0.2, "trust": 0.3, "decay": 0.1, "eps": 0.01, "clip": True}


SUM_SQUARES = ListKernel(
    FAMILY,
    "sum_squares",
    Rule(
        struct("SumSquares", factor=Scalar),
        "<x",
        lambda r, x: {"terms": [(x * r.factor).square()]},
        lambda rows, device: {"factor": 0.5},
        totals=1,
    ),
)
MAX_NORM = ListKernel(
    FAMILY,
    "max_norm",
    Rule(struct("MaxNorm"), "<x", lambda r, x: {"terms": [x.abs()]}, totals=1, fold=Fold.MAX),
)
AXPBY = ListKernel(
    FAMILY,
    "axpby",
    Rule(
        struct("Axpby", a=Scalar, b=Scalar, check_x=c_int32, check_y=c_int32),
        "<x <y >out",
        _axpby,
        lambda rows, device: {"a": 0.3, "b": -1.5, "check_x": True, "check_y": False},
    ),
)
TRUST_RATIO = ListKernel(
    FAMILY,
    "trust_ratio",
    Rule(
        struct(
            "TrustRatio",
            norms=Pointer,
            lr=Scalar,
            **dict.fromkeys(["trust", "decay", "eps"], c_float),
            clip=c_int32,
        ),
        "=grad <param?",
        _trust_ratio,
        _example_trust,
    ),
)
