import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import fused_dense


def dense(x, weight, bias=0):
    return x @ weight.T + bias


def dense_gelu_dense(x, weight1, bias1, weight2, bias2):
    h = dense(x, weight1, bias1)
    gelu = h / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
    return dense(gelu, weight2, bias2)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("make", "function", "autograd_function", "reference"),
    [
        (
            lambda: fused_dense.FusedDense(5, 3),
            fused_dense.fused_dense_function,
            fused_dense.FusedDenseFunc,
            dense,
        ),
        (
            lambda: fused_dense.FusedDense(5, 3, bias=False),
            fused_dense.dense_no_bias_function,
            fused_dense.DenseNoBiasFunc,
            dense,
        ),
        (
            lambda: fused_dense.FusedDenseGeluDense(5, 7, 3),
            fused_dense.fused_dense_gelu_dense_function,
            fused_dense.FusedDenseGeluDenseFunc,
            dense_gelu_dense,
        ),
    ],
    ids=["dense", "no_bias", "gelu"],
)
def test_each_form_follows_the_formula(
    device, make, function, autograd_function, reference, autocast
):
    torch.manual_seed(0)
    layer = make().to(device)
    x = torch.randn(2, 4, 5, device=device).mul(2).requires_grad_()
    tensors = [x, *layer.parameters()]
    expected = reference(*(tensor.double() for tensor in tensors))
    grad = torch.randn_like(expected)
    wanted = expected.float(), torch.autograd.grad(expected, tensors, grad)
    with torch.autocast(device, torch.half, enabled=autocast):
        outputs = layer(x), function(*tensors), autograd_function.apply(*tensors)
    for output in outputs:
        assert output.dtype == (torch.half if autocast else torch.float32)
        tolerance = 16 * torch.finfo(output.dtype).eps
        actual = output.float(), torch.autograd.grad(output, tensors, grad)
        assert_close(actual, wanted, rtol=tolerance, atol=tolerance)


def test_parameters_start_as_those_of_linear_layers():
    torch.manual_seed(0)
    expected = nn.Sequential(nn.Linear(5, 3), nn.Linear(5, 7), nn.Linear(7, 3))
    torch.manual_seed(0)
    actual = nn.Sequential(fused_dense.FusedDense(5, 3), fused_dense.FusedDenseGeluDense(5, 7, 3))
    assert_close(list(actual.parameters()), list(expected.parameters()))
    assert list(actual[1].state_dict()) == ["weight1", "bias1", "weight2", "bias2"]


def test_the_gelu_layer_needs_its_biases():
    with pytest.raises(AssertionError, match="bias=False"):
        fused_dense.FusedDenseGeluDense(2, 2, 2, bias=False)
