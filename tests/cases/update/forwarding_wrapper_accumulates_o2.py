"""A forwarding wrapper, built after initialize, that steps on every 4th call. apex patches only
the inner optimizer."""

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)


class Accumulate:
    def __init__(self, optimizer, n):
        self.optimizer, self.n, self.calls = optimizer, n, 0

    def __getattr__(self, name):
        return getattr(self.optimizer, name)

    def step(self):
        self.calls += 1
        if self.calls % self.n == 0:
            self.optimizer.step()

    def zero_grad(self):
        if self.calls % self.n == 0:
            self.optimizer.zero_grad()


model = nn.Linear(1, 1, bias=False)
nn.init.zeros_(model.weight)
model, opt = amp.initialize(
    model,
    torch.optim.SGD(model.parameters(), lr=0.125),
    opt_level="O2",
    loss_scale=128.0,
    verbosity=0,
)
opt = Accumulate(opt, 4)
for _ in range(4):
    with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as s:
        s.backward()
    opt.step()
    opt.zero_grad()
assert model.weight.item() == -0.5
