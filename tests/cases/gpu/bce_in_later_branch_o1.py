"""An O1 model adds an fp32 BCE term after a warm-up.

It must run as under apex, although CUDA's autocast bans the op and only first calls are watched.
Needs a GPU, real or virtual.
"""

import torch
from torch import nn

from apex_compat import amp


class Net(nn.Linear):
    warm = False

    def forward(self, x):
        logits = super().forward(x).float()
        if not self.warm:
            return logits.square().mean()
        return nn.functional.binary_cross_entropy(logits.sigmoid(), torch.ones_like(logits))


model = amp.initialize(Net(8, 1).cuda(), opt_level="O1", verbosity=0)
x = torch.randn(4, 8).cuda()
model(x)
model.warm = True
assert model(x).isfinite()
