"""A model that owns its optimizer and has a gradient hook, whose last backward was plain."""

import gc
import weakref

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)


class Net(nn.Linear):
    def mask(self, grad):
        return grad


def fold():
    model = Net(4, 1)
    model.opt = torch.optim.SGD(model.parameters(), lr=0.1)
    amp.initialize(model, model.opt, opt_level="O2", verbosity=0)
    model.weight.register_hook(model.mask)
    model(torch.ones(1, 4)).sum().backward()
    return weakref.ref(model)


alive = fold()
gc.collect()
gc.collect()
assert alive() is None
