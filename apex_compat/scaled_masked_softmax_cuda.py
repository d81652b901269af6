"""apex's ``scaled_masked_softmax_cuda`` and ``generic_scaled_masked_softmax_cuda`` extensions.

The second existed for the row lengths that the first could not take. This one takes any.
"""

from torch import Tensor

from apex_compat.ops import _lacking, _softmax

__all__ = ["backward", "forward", "get_batch_per_block"]
__getattr__ = _lacking.refusal(__name__, "scaled_masked_softmax_cuda")


def forward(input: Tensor, mask: Tensor, scale: _softmax.Scale) -> Tensor:
    """``softmax(scale * input)`` over the keys, with -10000 where the mask is 1.

    A row that is wholly masked gives zeros.

    Args:
        input: [batch, heads, queries, keys].
        mask: [batch or 1, 1, queries, keys], bool or uint8.
    """
    return _softmax.forward(input, mask, scale)


def backward(grad: Tensor, output: Tensor, scale: _softmax.Scale) -> Tensor:
    """The gradient of the input, as a new tensor."""
    return _softmax.backward(grad, output, scale)


def get_batch_per_block(queries: int, keys: int, batch: int, heads: int) -> int:
    """What a count of rows must be a multiple of. These kernels take any count."""
    return 1
