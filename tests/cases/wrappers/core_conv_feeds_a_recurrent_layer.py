"""A convolution's fp16 output feeds a GRU, LSTM or RNN, with an fp32 initial state made in forward.

Right: every level trains, plain or packed, and the gradients match fp32.
"""

import itertools

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from apex_compat import amp


class Net(nn.Module):
    def __init__(self, kind, packed):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(1, 3, 3, padding=1)
        self.rnn = kind(6, 8, batch_first=True)
        self.packed = packed

    def forward(self, x):
        x = self.conv(x).flatten(1, 2)
        state = torch.zeros(1, len(x), 8)
        if isinstance(self.rnn, nn.LSTM):
            state = (state, state)
        if self.packed:
            return self.rnn(pack_padded_sequence(x, [6, 4], batch_first=True), state)[0].data
        return self.rnn(x, state)[0]


x = torch.linspace(-1, 1, 24).view(2, 1, 2, 6)
for level, kind, packed in itertools.product(
    ("O2", "O3", "O1"), (nn.GRU, nn.LSTM, nn.RNN), (False, True)
):
    reference, model = Net(kind, packed), Net(kind, packed)
    reference(x).square().mean().backward()
    expected = torch.cat([p.grad.flatten() for p in reference.parameters()])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=level, loss_scale=128.0, verbosity=0
    )
    with amp.scale_loss(model(x).float().square().mean(), optimizer) as scaled:
        scaled.backward()
    grads = torch.cat([p.grad.float().flatten() for p in amp.master_params(optimizer)])
    assert (grads - expected).norm() < 1e-2 * expected.norm(), (level, kind, packed)
