"""Weights are clamped in a hook that runs after each step. The clamp must hold."""

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp

model = nn.Linear(1, 1, bias=False)
nn.init.zeros_(model.weight)
opt = torch.optim.SGD(model.parameters(), lr=1.0)
model, opt = amp.initialize(model, opt, opt_level="O2", loss_scale=128, verbosity=0)
opt.register_step_post_hook(lambda *_: model.weight.data.clamp_(-0.5, 0.5))

with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as scaled:
    scaled.backward()
opt.step()
assert_close(model.weight.item(), -0.5)
