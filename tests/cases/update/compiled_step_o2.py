"""optimizer.step is run under torch.compile, as torch's own recipe does. It must train at O2."""

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp

model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
model, opt = amp.initialize(model, opt, opt_level="O2", max_loss_scale=128, verbosity=0)
step = torch.compile(lambda: opt.step(), backend="eager")
before = model[1].bias.item()

for _ in range(3):
    opt.zero_grad()
    with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as scaled:
        scaled.backward()
    step()
assert_close(model[1].bias.item(), before - 0.3, atol=2e-3, rtol=0)
