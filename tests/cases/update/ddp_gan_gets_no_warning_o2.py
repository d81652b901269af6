"""A DDP GAN at O2 that runs both passes and then both steps. Nothing edits a gradient."""

import warnings

import torch
import torch.distributed as dist
from torch import nn

from apex_compat import amp

torch.manual_seed(0)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
G, D = nn.Linear(4, 4), nn.Linear(4, 1)
og, od = (torch.optim.SGD(m.parameters(), lr=0.01) for m in (G, D))
amp.initialize([G, D], [og, od], opt_level="O2", loss_scale=128.0, verbosity=0)
G, D = map(nn.parallel.DistributedDataParallel, (G, D))
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    for _ in range(3):
        og.zero_grad()
        od.zero_grad()
        fake = G(torch.randn(4, 4))
        with amp.scale_loss(D(fake.detach()).sigmoid().mean(), od) as s:
            s.backward()
        with amp.scale_loss(-D(fake).mean(), og) as s:
            s.backward()
        od.step()
        og.step()
assert not seen, str(seen[0].message)
