"""An average is swapped into the model, a checkpoint is saved, and the weights are swapped
back. Saving must not change the masters, which apex leaves alone."""

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp

model = nn.Linear(1, 1, bias=False)
nn.init.ones_(model.weight)
opt = torch.optim.SGD(model.parameters(), lr=2e-4)
model, opt = amp.initialize(model, opt, opt_level="O2", loss_scale=128, verbosity=0)

for _ in range(2):
    opt.zero_grad()
    with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as scaled:
        scaled.backward()
    opt.step()
    backup = model.weight.data.clone()
    model.weight.data.fill_(0.5)
    opt.state_dict()
    model.weight.data.copy_(backup)
assert_close(next(amp.master_params(opt)).item(), 0.9996, atol=1e-6, rtol=0)
