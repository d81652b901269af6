"""FGM with an optimizer that has a public getter (BertAdam.get_lr), called while the weight is
perturbed."""

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)


class Opt(torch.optim.SGD):
    def get_lr(self):
        return self.param_groups[0]["lr"]


def run(log):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    model, opt = amp.initialize(
        model, Opt(model.parameters(), lr=1e-5), opt_level="O2", loss_scale=128.0, verbosity=0
    )

    def backward():
        with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as s:
            s.backward()

    for _ in range(100):
        opt.zero_grad()
        backward()
        backup = model.weight.data.clone()
        model.weight.data.add_(0.1)
        backward()
        if log:
            opt.get_lr()
        model.weight.data = backup
        opt.step()
    return model.weight.item()


a, b = run(False), run(True)
assert a == b
