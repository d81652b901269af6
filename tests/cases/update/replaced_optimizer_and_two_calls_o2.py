"""A second stage of training gets a new optimizer, and the first is still referenced or awaits
collection. A loss that calls the model twice (siamese, R-Drop, real and fake) must still run
backward."""

import torch
from torch import nn

from apex_compat import amp

for _ in range(12):  # a fault could depend on the order of the optimizers
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    first = torch.optim.SGD(model.parameters(), lr=0.1)
    model, first = amp.initialize(model, first, opt_level="O2", loss_scale=128, verbosity=0)
    for opt in (first, torch.optim.SGD(model.parameters(), lr=0.01)):
        for _ in range(3):
            opt.zero_grad()
            loss = (model(torch.ones(1, 2)) - model(torch.zeros(1, 2))).sum()
            with amp.scale_loss(loss, opt) as scaled:
                scaled.backward()
            opt.step()
