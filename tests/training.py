"""Small models and loops that the tests of amp share."""

import torch
from torch import nn

from apex_compat import amp


def start(model, level="O2", make=torch.optim.SGD, lr=1.0, **options):
    options = {"loss_scale": 128.0, "verbosity": 0, **options}
    return amp.initialize(model, make(model.parameters(), lr=lr), opt_level=level, **options)


def dynamic(model, level="O2", **options):
    return start(model, level, **{"loss_scale": "dynamic", "max_loss_scale": 1024, **options})


def wrap(model, level, **options):
    return amp.initialize(model, opt_level=level, verbosity=0, **options)


def one_weight(value=0.0, device="cpu"):
    """A model whose gradient is its input."""
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.constant_(model.weight, value)
    return model


def loss_for(model, gradient):
    return model(torch.tensor([[gradient]], device=model.weight.device)).sum()


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def train(model, optimizer, *gradients):
    for gradient in gradients:
        optimizer.zero_grad()
        backward(loss_for(model, gradient), optimizer)
        optimizer.step()


def master(optimizer):
    return next(amp.master_params(optimizer))


def scale(loss_id=0):
    return amp.state_dict()[f"loss_scaler{loss_id}"]["loss_scale"]


def mlp(device="cpu", norm=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(8)] if norm else []
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 2)).to(device)


def batch(device="cpu"):
    return torch.arange(1.0, 25, device=device).square().sin().view(6, 4)


class Runs(nn.Linear):
    """Applies a function to its own output, which equals its input."""

    def __init__(self, function, width=4):
        super().__init__(width, width, bias=False)
        nn.init.eye_(self.weight)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def flat_grads(params):
    return torch.cat([p.grad.float().flatten() for p in params if p.grad is not None])


def relative_error(got, want):
    return ((got - want).norm() / want.norm()).item()
