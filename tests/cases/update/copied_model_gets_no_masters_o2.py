"""An O2 model is deep-copied and the copy gets a new optimizer, as each client does in
federated learning. It must train as the original does, with masters. Without them small updates
vanish, and Adam gives NaN."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp

original = nn.Linear(1, 1, bias=False)
nn.init.ones_(original.weight)
original = amp.initialize(original, opt_level="O2", loss_scale=128, verbosity=0)

for model in (original, copy.deepcopy(original)):
    start = model.weight.item()
    opt = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(100):
        opt.zero_grad()
        with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as scaled:
            scaled.backward()
        opt.step()
    assert_close(model.weight.item(), start - 0.01, atol=1e-3, rtol=0)
