"""apex's causal softmax extension, for scores of shape [batch * heads, length, length]."""

from torch import Tensor

from apex_compat.ops import _lacking, _softmax

__all__ = ["backward", "forward"]
__getattr__ = _lacking.refusal(__name__, "scaled_upper_triang_masked_softmax_cuda")


def forward(input: Tensor, scale: _softmax.Scale) -> Tensor:
    """Row i is ``softmax(scale * input)`` over columns 0 to i, and zero after them."""
    return _softmax.forward(input, None, scale, causal=True)


def backward(grad: Tensor, output: Tensor, scale: _softmax.Scale) -> Tensor:
    """The gradient of the input, as a new tensor."""
    return _softmax.backward(grad, output, scale, causal=True)
