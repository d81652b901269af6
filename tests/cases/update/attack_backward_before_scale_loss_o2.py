"""After zero_grad, an attack runs a plain backward for its input's gradient. Then comes the
scaled pass. As under apex, the attack's weight gradients must not count."""

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp

model = nn.Linear(1, 1, bias=False)
nn.init.zeros_(model.weight)
opt = torch.optim.SGD(model.parameters(), lr=1.0)
model, opt = amp.initialize(model, opt, opt_level="O2", loss_scale=128, verbosity=0)

opt.zero_grad()
x = torch.full((1, 1), 8.0, requires_grad=True)
model(x).sum().backward()
with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as scaled:
    scaled.backward()
opt.step()
assert_close(model.weight.item(), -1.0)
