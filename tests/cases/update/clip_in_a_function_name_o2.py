"""Reading master_params in a function whose name has 'clip' (CLIP, video clips)."""

import warnings

import torch
from torch import nn

from apex_compat import amp

torch.manual_seed(0)
model = nn.Linear(1, 1)
model, opt = amp.initialize(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    opt_level="O2",
    loss_scale=128.0,
    verbosity=0,
)


def train_clip():
    with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt, delay_unscale=True) as s:
        s.backward()
    for p in amp.master_params(opt):
        p.norm()


with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    train_clip()
assert not seen, str(seen[0].message)
