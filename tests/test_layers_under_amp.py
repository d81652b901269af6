"""Each layer trains at O1 and O2 as it does in fp32."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp
from tests.test_layers_as_torch_modules import LAYERS


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_follow_those_of_fp32(device, name, level):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(3, 4), LAYERS[name]()).to(device)
    model = copy.deepcopy(reference)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, loss_scale=64, verbosity=0)
    x = torch.randn(8, 3, device=device)
    for _ in range(2):
        reference(x).sin().mean().backward()
        with amp.scale_loss(model(x).sin().mean(), optimizer) as scaled:
            scaled.backward()
    actual = [param.grad for param in amp.master_params(optimizer)]
    assert_close(actual, [param.grad for param in reference.parameters()], rtol=0.01, atol=2e-3)
