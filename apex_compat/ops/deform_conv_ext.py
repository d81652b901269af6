"""The compiled ``deform_conv_ext`` of mmdetection and BasicSR.

The caller allocates every result, in any floating dtype. ``columns`` and ``ones`` were scratch
space and ``im2col_step`` a chunk size, so none of them is used. Like the original, these functions
record no graph and ignore autocast.

The numbers that follow the tensors start with the kernel size, stride, padding and dilation. **The
plain functions give each as width and height, and the modulated ones as height and width.** Then
come ``groups``, ``deformable_groups``, and what each docstring names.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from apex_compat._kernels.windows import wide

from . import _checks, _lacking
from ._library import no_autocast
from ._operators import DEFORM

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]
__getattr__ = _lacking.refusal(__name__, "deform_conv_ext")

_PAIRS = ("kernel", "stride", "pad", "dilation")
_PLAIN, _MODULATED = (
    [*(f"{name}_{axis}" for name in _PAIRS for axis in axes), "groups", "deformable_groups"]
    for axes in ("wh", "hw")
)
#: The tensors of the operator, in its order.
_TENSORS = ("input", "offset", "mask", "weight", "bias")


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    *numbers: int,
) -> int:
    """Overwrite ``output``. The last number is ``im2col_step``."""
    options = _checks.named([*_PLAIN, "im2col_step"], numbers)
    _forward((input, offset, None, weight, None), output, options)
    return 1


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    *numbers: int,
) -> int:
    """Fill ``grad_input`` and ``grad_offset``. The last number is ``im2col_step``."""
    options = _checks.named([*_PLAIN, "im2col_step"], numbers)
    results = {"input": grad_input, "offset": grad_offset}
    _backward((input, offset, None, weight, None), grad_output, results, options)
    return 1


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    columns: Tensor,
    ones: Tensor,
    *numbers: float,
) -> int:
    """Add ``scale`` times the gradient to ``grad_weight``. Last are ``scale, im2col_step``."""
    options = _checks.named([*_PLAIN, "scale", "im2col_step"], numbers)
    # The weight's gradient depends on the weight's shape, but not on its values.
    tensors = (input, offset, None, grad_weight, None)
    _backward(tensors, grad_output, {"weight": grad_weight}, options)
    return 1


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *numbers: int,
) -> None:
    """Overwrite ``output``. The last number is ``with_bias``: without it, ``bias`` is not read."""
    options = _checks.named([*_MODULATED, "with_bias"], numbers)
    _forward((input, offset, mask, weight, bias if options["with_bias"] else None), output, options)


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *numbers: int,
) -> None:
    """Add to the gradients of the weight and the bias, and fill the rest. Last is ``with_bias``."""
    options = _checks.named([*_MODULATED, "with_bias"], numbers)
    results = {"input": grad_input, "offset": grad_offset, "mask": grad_mask, "weight": grad_weight}
    if options["with_bias"]:
        results["bias"] = grad_bias
    tensors = (input, offset, mask, weight, bias if options["with_bias"] else None)
    _backward(tensors, grad_output, results, options)


def _arguments(tensors: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, ...]:
    """The operator's arguments, once the weight is known to fit the numbers."""
    kernel, *window = ([options[f"{name}_h"], options[f"{name}_w"]] for name in _PAIRS)
    _checks.has_kernel_size(tensors[3], kernel)
    _checks.has_groups(tensors[0], tensors[3], options["groups"])
    return *tensors, *window, options["deformable_groups"]


@torch.no_grad()
def _forward(tensors: Sequence[Any], output: Tensor, options: Mapping[str, Any]) -> None:
    arguments = _arguments(tensors, options)
    shape = DEFORM.output_shape(DEFORM.check(*arguments), arguments)
    _checks.floating_on_one_device(tensors[0], output=output)
    _checks.can_hold("output", output, shape, "[batch, out_channels, height, width] of the result")
    with no_autocast(output.device.type):
        output.copy_(torch.ops.apex_compat.deform_conv2d(*arguments))


@torch.no_grad()
def _backward(
    tensors: Sequence[Any],
    grad_output: Tensor,
    results: Mapping[str, Tensor],
    options: Mapping[str, Any],
) -> None:
    """``results`` has the caller's tensor for each gradient that is wanted, in `_TENSORS` order."""
    given = dict(zip(_TENSORS, tensors, strict=True))
    DEFORM.check(*_arguments(tensors, options))
    for name, result in results.items():
        _checks.floating_on_one_device(given["input"], **{f"grad_{name}": result})
        _checks.can_hold(f"grad_{name}", result, given[name].shape, f"the {name}'s")
    # A gradient has its tensor's dtype, and these two must not be rounded before they are added.
    sums = [name for name in ("weight", "bias") if name in results]
    given |= {name: given[name].to(wide(given[name].dtype)) for name in sums}
    gradients = torch.ops.apex_compat.deform_conv2d_backward(
        grad_output, *_arguments([*given.values()], options), [name in results for name in given]
    )
    for (name, result), gradient in zip(results.items(), gradients, strict=True):
        if name in sums:
            result.add_(gradient, alpha=options.get("scale", 1))
        else:
            result.copy_(gradient)
