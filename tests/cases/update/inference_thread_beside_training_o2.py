"""A second thread runs a separate frozen model (a teacher, a server) while the first trains at
O2. The models share nothing, so training must neither raise nor change."""

import sys
import threading

import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp


def train(beside):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    opt = torch.optim.Adam(model.parameters(), lr=1e-3)
    teacher = nn.Linear(2, 2).requires_grad_(False)
    amp.initialize([model, teacher], opt, opt_level="O2", loss_scale=128, verbosity=0)
    done = threading.Event()

    def serve():
        while beside and not done.is_set():
            teacher(torch.ones(1, 2))

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        for _ in range(150):
            opt.zero_grad()
            loss = (model(torch.ones(2, 64)) - 1).square().mean()
            with amp.scale_loss(loss, opt) as scaled:
                scaled.backward()
            opt.step()
    finally:
        done.set()
        thread.join()
    return model.state_dict()


sys.setswitchinterval(1e-5)  # it is a race, so switch often and try several times
alone = train(beside=False)
for _ in range(8):
    assert_close(train(beside=True), alone, atol=0, rtol=0)
