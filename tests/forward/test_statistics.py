"""Batch norm's running statistics after a batch that overflows."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state

from tests.training import backward, batch, start, wrap

pytestmark = pytest.mark.filterwarnings("ignore:apex_compat")


def encoder():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def test_a_submodule_goes_back_to_what_the_whole_model_has_learned_since(device):
    model, optimizer = start(nn.Sequential(encoder(), nn.Linear(4, 1)).to(device), "O1")
    for module in (model[0], model, model):
        backward(module(batch(device) + 5).sum(), optimizer)
    learned = model[0][1].running_mean.clone()
    backward(model[0](batch(device) * 1e9).sum(), optimizer)
    assert torch.equal(model[0][1].running_mean, learned)


def test_a_submodule_can_be_evaluated_after_a_batch_that_the_script_dropped(device):
    model = wrap(nn.Sequential(encoder()).to(device), "O1")
    model(batch(device) * 1e9)
    assert model[0].eval()(batch(device)).isfinite().all()


def test_a_batch_norm_that_is_added_later_is_guarded():
    model = wrap(nn.Sequential(nn.Linear(4, 4)), "O1")
    model(batch())
    model.append(nn.BatchNorm1d(4))
    for factor in (1, 1e9, 1):
        model(batch() * factor)
    assert model[1].running_mean.isfinite().all()


def test_an_ensemble_runs_under_vmap():
    models = wrap([encoder(), encoder()], "O1")
    state = stack_module_state(models)
    outputs = torch.vmap(lambda *own: functional_call(models[0], own, batch()))(*state)
    torch.testing.assert_close(outputs[1], models[1](batch()), atol=2e-2, rtol=0)
