"""The private names of apex that scripts read and write."""

import io
import math

import pytest
import torch
import torch.nn.functional as F

from apex_compat import amp
from apex_compat.amp import _amp_state
from apex_compat.amp._amp_state import maybe_print
from apex_compat.amp.scaler import LossScaler
from tests.training import (
    Runs,
    backward,
    batch,
    dynamic,
    loss_for,
    master,
    mlp,
    one_weight,
    scale,
    start,
    train,
    wrap,
)


def test_opt_properties_appear_at_initialize():
    assert not hasattr(_amp_state, "opt_properties")
    wrap(mlp(), "O2")
    assert _amp_state.opt_properties.master_weights is True
    assert _amp_state.opt_properties.options["loss_scale"] == "dynamic"
    amp.initialize(mlp(), enabled=False)
    assert _amp_state.opt_properties.opt_level is None


def test_maybe_print_follows_the_verbosity(capsys):
    maybe_print("shown")
    _amp_state.verbosity = 0
    maybe_print("hidden")
    assert capsys.readouterr().out == "shown\n"


def test_writes_to_a_scaler_take_effect_at_once(device):
    model, optimizer = dynamic(one_weight(device=device))
    train(model, optimizer, 1.0)
    scaler = _amp_state.loss_scalers[0]
    scaler._loss_scale, scaler._unskipped, scaler._scale_seq_len = 8.0, 0, 2
    train(model, optimizer, 1.0, 1.0)
    assert scaler.loss_scale() == 16.0
    scaler._min_loss_scale = 12.0
    train(model, optimizer, math.inf)
    assert (scaler._loss_scale, scaler._has_overflow) == (12.0, True)
    scaler.dynamic = False
    train(model, optimizer, 1.0, 1.0, 1.0)
    assert (scaler.loss_scale(), model.weight.item()) == (12.0, -6.0)


def test_a_scaler_works_alone_and_uses_its_factor():
    scaler = LossScaler("dynamic", init_scale=16.0, scale_factor=4.0)
    out = torch.empty(2)
    scaler.unscale([torch.tensor([16.0, 32.0]).half()], [out], None)
    assert (out.tolist(), scaler.update_scale()) == ([1.0, 2.0], False)
    scaler.unscale_with_stashed([torch.tensor([16.0, math.inf])], [out], [out])
    assert (out[0].item(), scaler.update_scale(), scaler.loss_scale()) == (2.0, True, 4.0)
    scaler.clear_overflow_state()
    file = io.BytesIO()
    torch.save(scaler, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (loaded.loss_scale(), loaded.factor, loaded._has_overflow) == (4.0, 4.0, False)


def test_a_script_may_run_the_overflow_check_itself():
    """As BERT pretraining does: it checks after its own all-reduce, and clears by hand."""
    model, optimizer = dynamic(one_weight())
    scaler = _amp_state.loss_scalers[0]
    for gradient in (1.0, 100.0, 2.0):
        backward(loss_for(model, gradient), optimizer, delay_overflow_check=True)
        scaler._overflow_buf = (~master(optimizer).grad.isfinite()).int().view(1)
        if scaler.update_scale():
            for param in optimizer._amp_stash.all_fp32_from_fp16_params:
                param.grad = None
        else:
            optimizer.step()
        model.zero_grad()
    assert model.weight.item() == -3.0
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 512.0, "unskipped": 1}


def test_the_stash_lists_parameters_as_apex_did():
    model, optimizer = dynamic(mlp(norm=True))
    stash = optimizer._amp_stash
    assert not stash.lazy_init_called
    optimizer._lazy_init_maybe_master_weights()
    stash.lazy_init_called = True
    halves = [*model[0].parameters(), *model[3].parameters()]
    assert list(map(id, stash.all_fp16_params)) == list(map(id, halves))
    assert list(map(id, stash.fp32_from_fp32_groups[0])) == list(map(id, model[1].parameters()))
    stash.all_fp32_from_fp16_params[0].data.fill_(0.5)
    optimizer._master_params_to_model_params()
    assert model[0].weight.eq(0.5).all()
    backward(model(batch()).sum(), optimizer, delay_unscale=True)
    assert (stash.params_have_scaled_gradients, stash.already_patched) == (True, False)
    backward(model(batch()).sum() * math.inf, optimizer)
    assert (stash.params_have_scaled_gradients, stash.already_patched) == (False, True)


def test_a_pass_can_be_driven_through_the_private_methods():
    model, optimizer = start(one_weight())
    optimizer._prepare_amp_backward()
    (loss_for(model, 3.0) * scale()).backward()
    optimizer._post_amp_backward(_amp_state.loss_scalers[0])
    optimizer.step()
    assert model.weight.item() == -3.0


def test_edits_of_the_op_lists_are_honoured_or_reported(monkeypatch):
    lists = amp.lists.functional_overrides
    monkeypatch.setattr(lists, "FP32_FUNCS", [*lists.FP32_FUNCS[1:], "relu"])
    with pytest.warns(UserWarning, match="binary_cross_entropy_with_logits was taken out"):
        model = wrap(Runs(lambda h: (h.dtype, F.relu(h).dtype)), "O1")
    assert model(batch()) == (torch.float16, torch.float32)
