"""An LSTM at O4, whose loss scale is 1. CUDA's autocast runs cuDNN RNNs in fp16 whatever its dtype.

Small gradients must survive, as they do in bf16.
Needs a GPU, real or virtual.
"""

import torch
from torch import nn

from apex_compat import amp

model = nn.LSTM(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O4", verbosity=0)
loss = model(torch.randn(3, 2, 8).cuda())[0].square().mean() * 1e-7
with amp.scale_loss(loss, optimizer) as scaled:
    scaled.backward()
assert all(p.grad.any() for p in model.parameters()), "every gradient underflowed"
