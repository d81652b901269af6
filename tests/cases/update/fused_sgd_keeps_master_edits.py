"""A script keeps `.data` of the optimizer's parameters, and decays them by hand before each
step. The decay must take effect, with FusedSGD as with torch's SGD (docs/opt-levels.md,
"Edits")."""

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp
from apex_compat.optimizers import FusedSGD


def train(make):
    model = nn.Linear(4, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = make(model.parameters(), lr=0.0)
    model, optimizer = amp.initialize(model, optimizer, opt_level="O2", loss_scale=1.0, verbosity=0)
    decayed = None
    for _ in range(4):
        optimizer.zero_grad()
        with amp.scale_loss(model(torch.ones(1, 4)).sum(), optimizer) as scaled:
            scaled.backward()
        decayed = decayed or [p.data for p in optimizer.param_groups[0]["params"]]
        torch._foreach_mul_(decayed, 0.5)
        optimizer.step()
    return model.weight.detach().float()


assert_close(train(torch.optim.SGD), torch.full((1, 4), 0.0625))
assert_close(train(FusedSGD), torch.full((1, 4), 0.0625))
