"""A model is compiled with fullgraph=True. One batch gives a NaN loss, and the next is smaller.
Right: the bad step is skipped and training goes on."""

import torch
from torch import nn

from apex_compat import amp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x):
        return self.layer(x)


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=8.0, verbosity=0)
compiled = torch.compile(model, backend="eager", fullgraph=True)
for batch in (
    torch.ones(3, 4),
    torch.full((3, 4), torch.nan),
    torch.ones(3, 4),
    torch.full((3, 4), torch.nan),
    torch.ones(2, 4),
):
    optimizer.zero_grad()
    with amp.scale_loss(compiled(batch).sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
assert amp.report().skipped_steps == 2
