import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_compat.mlp import MLP, MlpFunction, mlp_function

ACTIVATIONS = {"none": nn.Identity(), "relu": nn.ReLU(), "sigmoid": nn.Sigmoid()}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_follows_every_layer(device, activation, bias, autocast):
    torch.manual_seed(0)
    mlp = MLP([5, 7, 6, 3], bias, activation).to(device)
    x = torch.randn(4, 5, device=device, requires_grad=True)
    tensors = [x, *mlp.weights, *mlp.biases]
    expected = x.double()
    for index, weight in enumerate(mlp.weights):
        expected = expected @ weight.double().T + (mlp.biases[index] if bias else 0)
        expected = ACTIVATIONS[activation](expected)
    grad = torch.randn_like(expected)
    wanted = expected.float(), torch.autograd.grad(expected, tensors, grad)

    codes = int(bias), list(ACTIVATIONS).index(activation)
    with torch.autocast(device, torch.half, enabled=autocast):
        outputs = mlp(x), mlp_function(*codes, *tensors), MlpFunction.apply(*codes, *tensors)
    for output in outputs:
        assert output.dtype == (torch.half if autocast else torch.float32)
        actual = output.float(), torch.autograd.grad(output, tensors, grad)
        tolerance = 16 * torch.finfo(output.dtype).eps
        assert_close(actual, wanted, rtol=tolerance, atol=tolerance)


def test_keys_and_initial_spread_are_those_of_apex():
    torch.manual_seed(0)
    mlp = MLP([100, 700, 2])
    assert list(mlp.state_dict()) == ["weight_0", "bias_0", "weight_1", "bias_1"]
    assert mlp.weight_0.std().item() == pytest.approx((2 / 800) ** 0.5, rel=0.02)
    assert mlp.bias_0.std().item() == pytest.approx(700**-0.5, rel=0.1)


def test_replaced_parameters_are_the_ones_used():
    mlp = MLP([1, 1], bias=False)
    mlp.load_state_dict({"weight_0": torch.tensor([[3.0]])}, assign=True)
    assert mlp(torch.tensor([[2.0]])).item() == 6


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="'tanh'"):
        MLP([2, 2], activation="tanh")
    with pytest.raises(ValueError, match=r"got \[2\]"):
        MLP([2])
    with pytest.raises(TypeError, match="got 3"):
        mlp_function(0, 3, torch.ones(1, 1), torch.ones(1, 1))
    with pytest.raises(ValueError, match="as many biases"):
        mlp_function(1, 0, torch.ones(1, 1), torch.ones(1, 1))
