"""apex's ``fused_weight_gradient_mlp_cuda``: adds a linear layer's weight gradient to a buffer.

Both functions do ``total += grad.T @ input``, over all leading axes, for an ``input`` of
[..., inputs], a ``grad`` of [..., outputs] and a ``total`` of [outputs, inputs]. The product is
summed in fp32. They record no graph and ignore autocast.
"""

import math

import torch
from torch import Tensor

from apex_compat._kernels.products import add_product
from apex_compat.ops import _checks, _lacking
from apex_compat.ops._library import no_autocast

__all__ = ["wgrad_gemm_accum_fp16", "wgrad_gemm_accum_fp32"]
__getattr__ = _lacking.refusal(__name__, "fused_weight_gradient_mlp_cuda")


@torch.no_grad()
def wgrad_gemm_accum_fp32(input: Tensor, grad: Tensor, total: Tensor) -> None:
    """For an fp32 ``total``. The product is not rounded to 16 bits."""
    left, right = _operands(input, grad, total, (torch.float32,))
    with no_autocast(total.device.type):
        add_product(total[None], left[None], right[None])


@torch.no_grad()
def wgrad_gemm_accum_fp16(input: Tensor, grad: Tensor, total: Tensor) -> None:
    """For an fp16 or bf16 ``total``. The sum is rounded once."""
    left, right = _operands(input, grad, total, (torch.float16, torch.bfloat16))
    wide_total = total.float()
    with no_autocast(total.device.type):
        add_product(wide_total[None], left[None], right[None])
    total.copy_(wide_total)


def _operands(
    input: Tensor, grad: Tensor, total: Tensor, dtypes: tuple[torch.dtype, ...]
) -> tuple[Tensor, Tensor]:
    _checks.floating_on_one_device(input, grad=grad, total=total)
    if total.dtype not in dtypes:
        raise _checks.ArgumentError(
            f"total is {total.dtype}, but must be {' or '.join(map(str, dtypes))}. "
            "wgrad_gemm_accum_fp32 takes an fp32 total, and wgrad_gemm_accum_fp16 one of 16 bits."
        )
    rows = math.prod(input.shape[:-1])
    if not input.dim() or not grad.dim() or math.prod(grad.shape[:-1]) != rows:
        raise _checks.ArgumentError(
            f"input has shape {list(input.shape)} and grad {list(grad.shape)}, but they must be "
            "[..., inputs] and [..., outputs], with as many rows in each."
        )
    outputs, inputs = grad.size(-1), input.size(-1)
    _checks.can_hold("total", total, (outputs, inputs), "the last sizes of grad and of input")
    return grad.reshape(rows, outputs).t(), input.reshape(rows, inputs)
