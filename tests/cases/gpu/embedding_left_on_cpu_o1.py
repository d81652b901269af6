"""An O1 model keeps its first layer, a large embedding, on the CPU.

The layers on the GPU must compute in fp16.
Needs a GPU, real or virtual.
"""

import torch
from torch import nn

from apex_compat import amp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 8, device="cpu"), nn.Linear(8, 8).cuda()

    def forward(self, ids):
        return self.head(self.table(ids).cuda())


model = amp.initialize(Net(), opt_level="O1", verbosity=0)
seen = []
model.head.register_forward_hook(lambda _m, _i, out: seen.append(out.dtype))
model(torch.arange(4, device="cpu"))
assert seen == [torch.float16], seen
