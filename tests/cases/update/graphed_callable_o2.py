"""An O2 model with batch norm goes through make_graphed_callables, whose gradients are its own
buffers. Each step must give the same gradient.
Needs a GPU, real or virtual."""

import torch
from torch import nn

from apex_compat import amp

model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2", loss_scale=128.0, verbosity=0)
x = torch.randn(8, 8).cuda()
model = torch.cuda.make_graphed_callables(model, (x.clone(),))
grads = []
for _ in range(2):
    optimizer.zero_grad()
    with amp.scale_loss(model(x).mean(), optimizer) as scaled:
        scaled.backward()
    grads.append(model[1].bias.grad[0].item())
assert grads[0] == grads[1], grads
