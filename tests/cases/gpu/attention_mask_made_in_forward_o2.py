"""An O2 transformer builds its fp32 causal mask in forward, as torch's tutorial does.

Attention must stay in fp16, although CUDA's fused kernel refuses such a mask.
Needs a GPU, real or virtual.
"""

import torch
from torch import nn

from apex_compat import amp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0)

    def forward(self, x):
        return self.layer(x, nn.Transformer.generate_square_subsequent_mask(len(x), x.device))


model = amp.initialize(Net().cuda(), opt_level="O2", verbosity=0)
seen = []
model.layer.self_attn.register_forward_hook(lambda _m, _i, out: seen.append(out[0].dtype))
model(torch.randn(16, 2, 32).cuda())
assert seen == [torch.float16], seen
