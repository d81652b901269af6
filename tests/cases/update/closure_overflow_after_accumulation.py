"""Micro-batches are accumulated, and the last runs in step's closure (as Lightning does) and
overflows. The step must be skipped or use every micro-batch. It must not use the last one
alone."""

import torch
from torch import nn

from apex_compat import amp

model = nn.Linear(1, 1, bias=False)
nn.init.zeros_(model.weight)
opt = torch.optim.SGD(model.parameters(), lr=1.0)
model, opt = amp.initialize(model, opt, opt_level="O1", max_loss_scale=1024, verbosity=0)


def backward(gradient):
    with amp.scale_loss(model(torch.tensor([[gradient]])).sum(), opt) as scaled:
        scaled.backward()


for _ in range(3):
    backward(-32.0)
opt.step(closure=lambda: backward(100.0))
assert model.weight.item() in (0.0, -4.0), model.weight.item()
