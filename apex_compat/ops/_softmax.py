"""What apex's four scaled softmax modules share. They record no graph and ignore autocast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex_compat._kernels import softmax

from . import _checks
from ._library import no_autocast

#: Megatron passes the scale as a tensor of one element.
Scale = float | Tensor

_AXES = {False: ("batch", "heads", "queries", "keys"), True: ("batch * heads", "queries", "keys")}


@torch.no_grad()
def forward(input: Tensor, mask: Tensor | None, scale: Scale, causal: bool = False) -> Tensor:
    _checks.floating_on_one_device(input)
    _check_scores("input", input.shape, causal)
    if mask is not None:
        _check_mask(mask, input)
    with no_autocast(input.device.type):
        return softmax.forward(input, mask, _number(scale), causal)


@torch.no_grad()
def backward(grad: Tensor, output: Tensor, scale: Scale, causal: bool = False) -> Tensor:
    _checks.floating_beside("output", output, grad=grad)
    _check_scores("output", output.shape, causal)
    _checks.has_shape("grad", grad, output.shape, "the output's")
    with no_autocast(output.device.type):
        return softmax.backward(grad, output, _number(scale), causal)


def _number(scale: Scale) -> float:
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise _checks.ArgumentError(f"scale has shape {list(scale.shape)}, but must be one number.")
    return float(scale)


def _check_scores(name: str, shape: Sequence[int], causal: bool) -> None:
    axes = _AXES[causal]
    if len(shape) != len(axes):
        raise _checks.ArgumentError(
            f"{name} has shape {list(shape)}, but must have {len(axes)} dimensions: "
            f"[{', '.join(axes)}]."
        )
    if causal and shape[1] != shape[2]:
        raise _checks.ArgumentError(
            f"{name} has shape {list(shape)}, but a causal softmax needs as many queries as keys. "
            "Use scaled_masked_softmax_cuda with a mask."
        )


def _check_mask(mask: Tensor, input: Tensor) -> None:
    if mask.dtype not in (torch.bool, torch.uint8) or mask.device != input.device:
        raise _checks.ArgumentError(
            f"mask is {mask.dtype} on {mask.device}, but must be bool or uint8 on {input.device}, "
            "and true where a score is left out."
        )
    masks = 1 if mask.shape[:1] == (1,) else len(input)
    _checks.has_shape("mask", mask, (masks, 1, *input.shape[2:]), "[batch or 1, 1, queries, keys]")
