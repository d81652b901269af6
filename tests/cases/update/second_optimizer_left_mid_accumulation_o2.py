"""Adam, then SGD, HF-style model.zero_grad(). Adam's phase ends in the middle of an
accumulation."""

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)
model = nn.Linear(1, 1, bias=False)
nn.init.zeros_(model.weight)
adam, sgd = (
    torch.optim.Adam(model.parameters(), lr=0.0),
    torch.optim.SGD(model.parameters(), lr=0.125),
)
model, _ = amp.initialize(model, [adam, sgd], opt_level="O2", loss_scale=128.0, verbosity=0)


def epoch(opt, batches, accumulate=2):
    model.zero_grad()
    for i in range(batches):
        with amp.scale_loss(model(torch.ones(1, 1)).sum() / accumulate, opt) as s:
            s.backward()
        if (i + 1) % accumulate == 0:
            opt.step()
            model.zero_grad()


epoch(adam, 3)
epoch(sgd, 20)
assert model.weight.item() == -1.25
