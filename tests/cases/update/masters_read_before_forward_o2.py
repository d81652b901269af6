"""A penalty on amp.master_params is computed before the forward pass. Backward must run, so
looking for edits must move no version counter.
Needs a GPU, real or virtual."""

import torch
from torch import nn

from apex_compat import amp

model = nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2", loss_scale=1.0, verbosity=0)
penalty = sum(p.norm() for p in amp.master_params(optimizer))
with amp.scale_loss(model(torch.randn(4, 8).cuda()).mean() + penalty, optimizer) as scaled:
    scaled.backward()
