"""SAM's documented loop, with a plain backward (bf16 needs no scale), at O5."""

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)


class SAM(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.base = torch.optim.SGD(self.param_groups, lr=0.25)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure):
        moved = [(p, p.clone()) for p in self.param_groups[0]["params"] if p.grad is not None]
        for p, _ in moved:
            p.add_(0.5 * p.grad.sign())
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for p, old in moved:
            p.copy_(old)
        self.base.step()


def run(level):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    model, opt = amp.initialize(model, SAM(model.parameters()), opt_level=level, verbosity=0)

    def closure():
        (model(torch.ones(1, 1)).square().sum() / 2).backward()

    closure()
    opt.step(closure)
    return model.weight.item()


want, got = run("O0"), run("O5")
assert got == want
