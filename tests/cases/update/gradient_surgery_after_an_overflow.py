"""PCGrad / A-GEM: keep each task's gradient, zero_grad between. apex skips the step if any pass
overflowed."""

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)
model = nn.Linear(4, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
model, opt = amp.initialize(model, opt, opt_level="O1", verbosity=0)
x = torch.randn(8, 4)
for _ in range(8):
    grads = []
    for task, weight in enumerate([3.0, 0.01]):
        opt.zero_grad()
        with amp.scale_loss(weight * model(x)[:, task].square().mean(), opt) as s:
            s.backward()
        grads.append([p.grad.clone() for p in amp.master_params(opt)])
    for p, a, b in zip(amp.master_params(opt), *grads, strict=True):
        p.grad = a + b
    opt.step()
    assert all(p.isfinite().all() for p in model.parameters())
