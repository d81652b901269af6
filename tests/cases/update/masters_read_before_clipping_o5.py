"""O5, plain backward: reading the masters (to log a norm) must change nothing."""

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)


def run(log):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    model, opt = amp.initialize(
        model, torch.optim.SGD(model.parameters(), lr=1.0), opt_level="O5", verbosity=0
    )
    (100 * model(torch.ones(1, 1)).sum()).backward()
    if log:
        [p.grad.norm() for p in amp.master_params(opt)]
    torch.nn.utils.clip_grad_value_(model.parameters(), 1.0)
    opt.step()
    return model.weight.item()


assert run(True) == run(False) == -1.0, (run(True), run(False))
