"""apex's ``scaled_softmax_cuda`` extension, for scores of shape [batch, heads, queries, keys]."""

from torch import Tensor

from apex_compat.ops import _lacking, _softmax

__all__ = ["backward", "forward"]
__getattr__ = _lacking.refusal(__name__, "scaled_softmax_cuda")


def forward(input: Tensor, scale: _softmax.Scale) -> Tensor:
    """``softmax(scale * input)`` over the keys."""
    return _softmax.forward(input, None, scale)


def backward(grad: Tensor, output: Tensor, scale: _softmax.Scale) -> Tensor:
    """The gradient of the input, as a new tensor."""
    return _softmax.backward(grad, output, scale)
