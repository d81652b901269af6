"""A checkpointing planner returns a module that keeps the real layers in a plain dict of edges.

The layers are not registered children, so `.half()` never reaches them; the optimizer was built
from the original model. Right: O2 trains, the layers compute in fp16, and losses follow fp32.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex_compat import amp


class Segment(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.plan = {"edges": {(i, i + 1): {0: {"module": m}} for i, m in enumerate(layers)}}

    def forward(self, x):
        for edge in self.plan["edges"].values():
            x = checkpoint(lambda t, op=edge[0]["module"]: op(t), x, use_reentrant=True)
        return x


def train(level):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 5)
    )
    x, y = torch.randn(8, 3, 6, 6, requires_grad=True), torch.randint(5, (8,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    segment = Segment([Segment(model[:3]), *model[3:]])
    segment, optimizer = amp.initialize(
        segment, optimizer, opt_level=level, loss_scale=128.0, verbosity=0
    )
    seen = set()
    model[0].register_forward_hook(lambda _m, _i, out: seen.add(out.dtype))
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(segment(x), y)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        losses.append(loss.item())
    assert all(v.dtype != torch.float16 for v in model.state_dict().values())
    return torch.tensor(losses), seen


expected, _ = train("O0")
losses, seen = train("O2")
assert seen == {torch.float16}, seen
assert expected[-1] < 0.7 * expected[0]
torch.testing.assert_close(losses, expected, rtol=5e-3, atol=0)
