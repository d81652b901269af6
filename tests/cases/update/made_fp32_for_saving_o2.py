"""model.float(); save; model.half(): saving must change nothing."""

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)


def run(save):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    model, opt = amp.initialize(
        model,
        torch.optim.Adam(model.parameters(), lr=1e-4),
        opt_level="O2",
        loss_scale=128.0,
        verbosity=0,
    )
    for i in range(6):
        opt.zero_grad()
        with amp.scale_loss(model(torch.ones(1, 4)).sum(), opt) as s:
            s.backward()
        opt.step()
        if i == 2:
            model.float()
            if save:
                opt.state_dict()
            model.half()
    return [p.tolist() for p in amp.master_params(opt)]


a, b = run(False), run(True)
assert a == b, (a, b)
