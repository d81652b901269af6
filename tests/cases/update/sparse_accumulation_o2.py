"""A sparse EmbeddingBag accumulates over two passes at O2, the first with delay_unscale. The
master's gradient must be their sum, although the CPU cannot add sparse half tensors."""

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp

model = nn.EmbeddingBag(5, 2, mode="sum", sparse=True)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
model, opt = amp.initialize(model, opt, opt_level="O2", loss_scale=8, verbosity=0)
for rows, delay in (([0, 1], True), ([1, 3], False)):
    with amp.scale_loss(model(torch.tensor([rows])).sum(), opt, delay_unscale=delay) as scaled:
        scaled.backward()
(master,) = amp.master_params(opt)
assert_close(master.grad.to_dense()[:, 0], torch.tensor([1.0, 2, 0, 1, 0]))
