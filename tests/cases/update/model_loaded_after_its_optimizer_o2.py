"""Resume an apex or fp32 checkpoint, optimizer first, then build Lookahead (or an EMA from
amp.master_params)."""

import copy

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)


class Lookahead:
    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0
        self.slow = [
            p.detach().float().clone() for g in optimizer.param_groups for p in g["params"]
        ]

    def step(self):
        self.optimizer.step()
        self.calls += 1
        if self.calls % 2 == 0:
            for p, slow in zip(self.optimizer.param_groups[0]["params"], self.slow, strict=True):
                p.data.copy_(slow.lerp_(p.data, 0.5))


def build(value):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, value)
    return model, torch.optim.SGD(model.parameters(), lr=0.0)


saved = copy.deepcopy([each.state_dict() for each in build(8.0)])
model, opt = amp.initialize(*build(0.0), opt_level="O2", loss_scale=128.0, verbosity=0)
opt.load_state_dict(saved[1])
model.load_state_dict(saved[0])
ema = [p.item() for p in amp.master_params(opt)]
look = Lookahead(opt)
for _ in range(3):
    opt.zero_grad()
    with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as s:
        s.backward()
    look.step()
assert (ema, model.weight.item()) == ([8.0], 8.0)
