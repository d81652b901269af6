"""Matrix products that are added to a running total."""

import torch
from torch import Tensor

_HAS_WIDE_PRODUCT = "dtype" in torch.ops.aten.bmm.overloads()


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """``total += a @ b`` over a batch of matrices, for an fp32 or fp64 ``total``.

    The product is never rounded to 16 bits, which a sum over a whole batch can overflow.
    """
    single = len(total) == 1
    if single:
        total, a, b = total[0], a[0], b[0]
    if a.dtype is b.dtype and total.dtype is torch.float32 and _multiplies_into_fp32(a):
        total += (torch.mm if single else torch.bmm)(a, b, out_dtype=total.dtype)
    else:
        (total.addmm_ if single else total.baddbmm_)(a.to(total.dtype), b.to(total.dtype))


def _multiplies_into_fp32(half: Tensor) -> bool:
    if not (_HAS_WIDE_PRODUCT and half.is_cuda and half.element_size() == 2) or torch.version.hip:
        return False
    return half.dtype is torch.float16 or torch.cuda.get_device_capability(half.device) >= (8, 0)
