"""Weight decay is applied by hand to amp.master_params between backward and step, as fastai
does. The first step after loading a checkpoint must apply it too: the resume is to be exact."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp


def build():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    return amp.initialize(model, opt, opt_level="O2", loss_scale=128, verbosity=0)


def step(model, opt):
    opt.zero_grad()
    with amp.scale_loss(model(torch.ones(1, 1)).sum(), opt) as scaled:
        scaled.backward()
    for master in amp.master_params(opt):
        master.data.mul_(0.99)
    opt.step()
    return model.weight.item()


model, opt = build()
step(model, opt)
resumed, resumed_opt = build()
resumed.load_state_dict(model.state_dict())
resumed_opt.load_state_dict(copy.deepcopy(opt.state_dict()))
assert_close(step(resumed, resumed_opt), step(model, opt))
