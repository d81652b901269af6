"""Adversarial training (PGD, AWP) rebinds a weight's .data, runs a second pass, and puts it
back. The weight is unchanged by then, so its master must keep the low bits and small updates
must add up."""

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp

model = nn.Linear(1, 1, bias=False)
nn.init.ones_(model.weight)
opt = torch.optim.SGD(model.parameters(), lr=1e-4)
model, opt = amp.initialize(model, opt, opt_level="O2", loss_scale=128, verbosity=0)


def backward():
    with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as scaled:
        scaled.backward()


for _ in range(200):
    opt.zero_grad()
    backward()
    backup = model.weight.data.clone()
    model.weight.data = model.weight.data + 0.01
    backward()
    model.weight.data = backup
    opt.step()
assert_close(model.weight.item(), 0.96, atol=1e-3, rtol=0)
