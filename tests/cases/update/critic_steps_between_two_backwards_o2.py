"""A GAN steps its critic, and then sends the generator's loss through the graph it had before.
At apex's O2 that ran, on the critic's new weight, since masters were copied back through .data.
It must give the same hand-computed weights."""

import torch
from torch import nn

from apex_compat import amp

g, d = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
opts = [torch.optim.SGD(net.parameters(), lr=0.25) for net in (g, d)]
for net in (g, d):
    nn.init.ones_(net.weight)
(g, d), (g_opt, d_opt) = amp.initialize([g, d], opts, opt_level="O2", loss_scale=8, verbosity=0)
score = d(g(torch.ones(1, 1))).sum()
d_opt.zero_grad()
with amp.scale_loss(score, d_opt) as scaled:
    scaled.backward(retain_graph=True)
d_opt.step()
g_opt.zero_grad()
with amp.scale_loss(-score, g_opt) as scaled:
    scaled.backward()
g_opt.step()
assert (d.weight.item(), g.weight.item()) == (0.75, 1 + 0.25 * 0.75)
