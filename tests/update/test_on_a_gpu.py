"""What a step asks of a GPU: how often the host waits, and how many kernels it launches."""

import copy
import functools

import pytest
import torch
from torch import nn

from apex_compat import amp
from apex_compat.optimizers import FusedAdam
from tests import virtual_gpu
from tests.training import backward, batch, dynamic, mlp

pytestmark = pytest.mark.gpu
counted = pytest.mark.skipif(not virtual_gpu.ACTIVE, reason="only the virtual GPU counts")

TORCHS = {
    "AdamW": torch.optim.AdamW,
    "SGD": torch.optim.SGD,
    "SGD with momentum": functools.partial(torch.optim.SGD, momentum=0.9, dampening=0.5),
}


def step(model, optimizer, x, factor=1.0):
    optimizer.zero_grad()
    backward(model(x).square().mean() * factor, optimizer)
    optimizer.step()


def counts_of(function):
    for _ in range(3):
        function()
    before = virtual_gpu.counts()
    function()
    return virtual_gpu.counts().since(before)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", TORCHS)
def test_torchs_fused_optimizers_skip_as_its_others_do(name, level):
    results = []
    for fused in (False, True):
        make = functools.partial(TORCHS[name], fused=fused)
        model, optimizer = dynamic(mlp("cuda"), level, make=make, lr=0.01)
        skipped = amp.report().skipped_steps
        for factor in (1e9, 1.0, 1e9, 1.0, 1.0, 1e9):
            step(model, optimizer, batch("cuda"), factor)
        assert amp.report().skipped_steps - skipped == 3
        assert not hasattr(optimizer, "found_inf")
        results.append([*amp.master_params(optimizer), optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-3, atol=1e-5)


@counted
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", TORCHS)
def test_the_host_waits_once_and_never_for_a_fused_optimizer(name, fused, level):
    model = mlp("cuda")
    model[0].bias.requires_grad_(False)  # it never gets any state
    make = functools.partial(TORCHS[name], fused=fused)
    model, optimizer = dynamic(model, level, make=make, lr=0.01)
    assert counts_of(functools.partial(step, model, optimizer, batch("cuda"))).waits == 1 - fused


@counted
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_takes_at_most_two_more_launches_than_torch_amps(fused, level):
    theirs, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))).cuda(), batch("cuda")
    make = FusedAdam if fused else torch.optim.AdamW
    ours = functools.partial(step, *dynamic(copy.deepcopy(theirs), level, make=make, lr=1e-3), x)
    optimizer = torch.optim.AdamW(theirs.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(init_scale=1024)

    def peer():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            output = theirs(x)
        scaler.scale(output.float().square().mean() * 1.0).backward()
        scaler.step(optimizer)
        scaler.update()

    assert counts_of(ours).launches <= counts_of(peer).launches + 2
