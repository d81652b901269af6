"""A pass that is given two optimizers overflows without reaching the second one's parameters. A
later pass does reach them. Both optimizers must still skip, as in apex."""

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp

nets = [nn.Linear(1, 1, bias=False) for _ in range(2)]
opts = [torch.optim.SGD(net.parameters(), lr=1.0) for net in nets]
nets, opts = amp.initialize(nets, opts, opt_level="O2", max_loss_scale=1024, verbosity=0)
before = [net.weight.item() for net in nets]

for net, value in zip(nets, (1000.0, 1.0), strict=True):
    with amp.scale_loss(net(torch.full((1, 1), value)).sum(), opts) as scaled:
        scaled.backward()
for opt in opts:
    opt.step()
assert_close([net.weight.item() for net in nets], before)
