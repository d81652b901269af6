"""O5, plain backward: a batch is dropped by model.zero_grad(), and the next uses another
head."""

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)
heads = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
heads, opt = amp.initialize(
    heads, torch.optim.SGD(heads.parameters(), lr=0.1), opt_level="O5", verbosity=0
)
before = heads[0].weight.item()
for head, x in zip(heads, [float("nan"), 1.0], strict=True):
    head(torch.full((1, 1), x)).sum().backward()
    if torch.nn.utils.clip_grad_norm_(amp.master_params(opt), 1.0).isfinite():
        opt.step()
    heads.zero_grad()
for _ in range(3):
    heads[1](torch.ones(1, 1)).sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(amp.master_params(opt), 1.0)
    heads.zero_grad()
assert norm.isfinite() and heads[0].weight.item() == before
