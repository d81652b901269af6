"""A reentrant checkpoint spans two GPUs, under our DistributedDataParallel.

It must reduce once, although the inner pass ends on another device's thread, where nothing shows
that it is nested. Needs two GPUs, real or virtual.
"""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex_compat.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b = (
            nn.Linear(4, 4).cuda(0),
            nn.Linear(4, 4).cuda(0),
            nn.Linear(4, 4).cuda(1),
        )

    def forward(self, x):
        return checkpoint(lambda t: self.b(self.a(t).cuda(1)), self.stem(x), use_reentrant=True)


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
with tempfile.TemporaryDirectory() as folder:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
    model = DistributedDataParallel(Net(), gradient_average=False, gradient_predivide_factor=2.0)
    model(torch.ones(1, 4).cuda(0)).sum().backward()
    assert model.module.b.bias.grad[0] == 0.5, model.module.b.bias.grad
