"""Fused steps on the half gradients must be impossible to tell from steps on master gradients."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import _kernels, amp
from apex_compat.optimizers import FusedAdagrad, FusedAdam, FusedSGD
from tests.training import backward, batch, dynamic, mlp

pytestmark = pytest.mark.filterwarnings("ignore:apex_compat")


def held(optimizer):
    return optimizer.param_groups[0]["params"]


def double_first_gradient(optimizer, args, kwargs):
    held(optimizer)[0].grad.mul_(2)


#: What a script may do between backward and step. Each returns what it saw.
INTERRUPTIONS = {
    "nothing": lambda m, o: None,
    "read a master gradient": lambda m, o: held(o)[0].grad.clone(),
    "clip the masters": lambda m, o: nn.utils.clip_grad_norm_(held(o), 0.01),
    "clip the model": lambda m, o: nn.utils.clip_grad_norm_(m.parameters(), 0.01),
    "edit a half gradient": lambda m, o: m[0].weight.grad.data.zero_(),
    "model.zero_grad": lambda m, o: m[0].zero_grad(),
    "optimizer.zero_grad": lambda m, o: o.zero_grad(set_to_none=True),
    "edit a weight": lambda m, o: m[0].weight.data.clamp_(-0.25, 0.25).clone(),
    "edit a master": lambda m, o: held(o)[0].data.clamp_(-0.25, 0.25).clone(),
    "another scaled pass": lambda m, o: backward(m(batch()).sum(), o),
    "a plain pass": lambda m, o: m(batch()).sum().backward(),
    "state_dict": lambda m, o: copy.deepcopy(o.state_dict()["amp_master_weights"]["weights"]),
    "pickle a master": lambda m, o: pickle.loads(pickle.dumps(held(o)[0])),
    "a step hook": lambda m, o: o.register_step_pre_hook(double_first_gradient) and None,
}


def run(make, interrupt, shortcut, device="cpu", level="O2"):
    model, optimizer = dynamic(mlp(device, norm=True), level, make=make, lr=0.01)
    if not shortcut:
        list(amp.master_params(optimizer))
    _kernels.reset_usage()
    seen = None
    for step in range(6):
        optimizer.zero_grad()
        backward(model(batch(device)).square().mean() * (1e6 if step == 1 else 1), optimizer)
        if step == 3:
            seen = interrupt(model, optimizer)
        optimizer.step()
    assert any(use.kernel.startswith("adopting") for use in _kernels.usage()) == shortcut
    return seen, list(model.parameters()), list(amp.master_params(optimizer))


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_whatever_a_script_does_it_sees_the_same_bits(name):
    fast, slow = (run(FusedAdam, INTERRUPTIONS[name], shortcut) for shortcut in (True, False))
    assert_close(fast, slow, atol=0, rtol=0)
    assert {type(master) for master in fast[2]} == {torch.Tensor, nn.Parameter}


@pytest.mark.parametrize("level", ["O2", "O5"])
@pytest.mark.parametrize(
    "make", [FusedAdam, functools.partial(FusedSGD, momentum=0.9), FusedAdagrad]
)
def test_each_optimizer_on_each_backend(make, level, kernel_device):
    edit = INTERRUPTIONS["edit a weight"]
    fast, slow = (run(make, edit, shortcut, kernel_device, level) for shortcut in (True, False))
    assert_close(fast, slow, atol=0, rtol=0)
