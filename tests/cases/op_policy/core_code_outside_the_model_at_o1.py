"""An O1 script calls parts of the model directly and does its own maths on the results.

apex patched torch everywhere, so all of this ran. Right: the layers still compute in fp16, and
nothing outside them meets a dtype error or an fp16 overflow.
"""

import torch
from torch import nn

from apex_compat import amp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.table = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return self.encoder(x)

    def score(self, x):
        return self.encoder(x) @ self.table


torch.manual_seed(0)
model, criterion = Net(), nn.Linear(8, 3)  # the criterion's weights never go through initialize
optimizer = torch.optim.SGD([*model.parameters(), *criterion.parameters()], lr=0.1)
x, queue = torch.randn(4, 8), torch.randn(8, 5)


def losses():
    return [
        criterion(model(x)).square().mean(),
        (model.forward(x) @ queue).square().mean(),
        nn.functional.mse_loss(model.encoder(x), x),
        model.score(x).square().mean(),
        (model(x).abs() + 12).exp().sum().log() / 12,
    ]


expected = torch.stack(losses()).detach()
model, optimizer = amp.initialize(model, optimizer, opt_level="O1", loss_scale=128.0, verbosity=0)
seen = set()
model.encoder[0].register_forward_hook(lambda _m, _i, out: seen.add(out.dtype))
got = torch.stack([loss.float() for loss in losses()])
with amp.scale_loss(got.sum(), optimizer) as scaled:
    scaled.backward()
assert seen == {torch.float16}, seen
torch.testing.assert_close(got.detach(), expected, rtol=5e-3, atol=0)
assert all(p.grad.isfinite().all() and p.grad.any() for p in amp.master_params(optimizer))
