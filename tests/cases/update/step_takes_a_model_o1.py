"""optimizer.step(model) at O1: apex passes arguments on."""

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)


class Opt(torch.optim.SGD):
    def step(self, model):
        assert isinstance(model, nn.Module)
        super().step()


model = nn.Linear(1, 1)
model, opt = amp.initialize(
    model, Opt(model.parameters(), lr=0.1), opt_level="O1", loss_scale=128.0, verbosity=0
)
with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as s:
    s.backward()
opt.step(model)
