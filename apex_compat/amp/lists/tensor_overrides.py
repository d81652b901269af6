"""What apex cast among the methods of ``torch.Tensor``."""

import torch

from apex_compat.amp.lists import torch_overrides

MODULE = torch.Tensor


def _methods(names: list[str]) -> list[str]:
    return [name for name in names if hasattr(MODULE, name)]


_ARITHMETIC = [
    f"__{side}{op}__" for op in ("add", "sub", "mul", "truediv") for side in ("", "r", "i")
]
_COMPARISONS = [f"__{op}__" for op in ("eq", "ne", "lt", "le", "gt", "ge")]

FP16_FUNCS = _methods(["__matmul__", *torch_overrides.FP16_FUNCS])
FP32_FUNCS = _methods(["__ipow__", "__pow__", "__rpow__", "cpu", *torch_overrides.FP32_FUNCS])
CASTS = _methods([*_ARITHMETIC, *_COMPARISONS, *torch_overrides.CASTS])
SEQUENCE_CASTS: list[str] = []
