"""At O2 a loop never calls zero_grad (apex clears half and master gradients itself), logs after
clipping model.parameters(), and takes a gradient penalty with autograd.grad. As in apex, each
step must use the gradient of its own pass alone."""

import warnings

import torch
from torch import nn

from apex_compat import amp

warnings.simplefilter("ignore")
model = nn.Linear(2, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2", loss_scale=128.0, verbosity=0)
seen = []
for _ in range(2):
    x = torch.ones(1, 2, requires_grad=True)
    loss = model(x).sum()
    torch.autograd.grad(loss, x, retain_graph=True)  # writes to no .grad
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    seen.append(optimizer.param_groups[0]["params"][0].grad[0, 0].item())
    nn.utils.clip_grad_norm_(model.parameters(), 1e6)  # clips nothing
    optimizer.step()
assert seen == [1.0, 1.0], seen
