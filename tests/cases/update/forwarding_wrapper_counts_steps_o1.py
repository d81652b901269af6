"""The Noam wrapper at O1: under apex its step runs even when the inner step is skipped, and its
__dict__ is its own."""

import io

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)


class Noam:
    def __init__(self, optimizer):
        self.optimizer, self._step = optimizer, 0

    def __getattr__(self, name):
        return getattr(self.optimizer, name)

    def step(self):
        self._step += 1
        for g in self.optimizer.param_groups:
            g["lr"] = 1e-3 * self._step
        self.optimizer.step()

    def state_dict(self):
        return {k: v for k, v in self.__dict__.items() if k != "optimizer"}


model = nn.Linear(4, 1)
model, opt = amp.initialize(
    model, torch.optim.SGD(model.parameters(), lr=0.0), opt_level="O1", verbosity=0
)
opt = Noam(opt)
for _ in range(6):
    opt.zero_grad()
    with amp.scale_loss(model(torch.ones(2, 4)).sum(), opt) as s:
        s.backward()
    opt.step()
torch.save(opt.state_dict(), io.BytesIO())
assert opt._step == 6
