"""keep_fp32, autocast, restore, disable_casts, the function casts and the handle API."""

import copy
import math
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from apex_compat import amp
from apex_compat.optimizers import FusedAdam
from tests.training import (
    Runs,
    backward,
    batch,
    loss_for,
    master,
    mlp,
    one_weight,
    start,
    train,
    wrap,
)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("before", [False, True])
def test_an_island_computes_in_fp32(level, by_class, before):
    island = Runs(lambda h: (h * 1000) @ (torch.eye(4) * 1000))
    model = nn.Sequential(Runs.__base__(4, 4), island)
    nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
    if before:
        amp.keep_fp32(Runs if by_class else island)
    wrap(model, level)
    if not before:
        amp.keep_fp32(Runs if by_class else island)
    assert island.weight.dtype == torch.float32
    assert model[0].weight.dtype == (torch.float32 if level == "O1" else torch.float16)
    assert model(torch.ones(1, 4)).tolist() == [[1e6] * 4]
    assert amp.report().repairs == ()


def test_a_late_island_keeps_its_masters_values_and_trains_on():
    model, optimizer = start(one_weight(1.0), lr=2**-14)
    train(model, optimizer, 1.0)
    amp.keep_fp32(model)
    train(model, optimizer, 1.0)
    assert master(optimizer) is model.weight
    assert model.weight.item() == 1 - 2**-13


def test_keep_fp32_names_what_it_cannot_take():
    with pytest.raises(TypeError, match="float_function"):
        amp.keep_fp32(torch.exp)


@pytest.mark.parametrize(
    ("level", "dtype"), [("O0", torch.float32), ("O2", torch.float16), ("O4", torch.bfloat16)]
)
def test_autocast_covers_code_outside_the_model(level, dtype, device):
    wrap(mlp(device), level)
    x = batch(device)
    with amp.autocast():
        product = x @ x.T
        assert (product.dtype, product.exp().dtype) == (dtype, torch.float32)
    assert (x @ x.T).dtype == torch.float32
    assert amp.autocast()(lambda: x @ x.T)().dtype == dtype


@pytest.mark.filterwarnings("error:.*optimizer.step")
@pytest.mark.parametrize("make", [torch.optim.Adam, FusedAdam])
def test_restore_gives_plain_objects_that_train_on_as_fp32_would(make):
    model, optimizer = start(mlp(norm=True), make=make, lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
    backward(model(batch()).square().mean(), optimizer)
    optimizer.step()
    masters = [p.detach().clone() for p in amp.master_params(optimizer)]
    reference = mlp(norm=True)
    with torch.no_grad():
        for param, values in zip(reference.parameters(), masters, strict=True):
            param.copy_(values)
    plain = make(reference.parameters(), lr=1e-3)
    plain.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    assert amp.restore(model, optimizer) == (model, optimizer)
    assert_close(list(model.parameters()), masters, atol=0, rtol=0)
    assert b"apex_compat" not in pickle.dumps(model)
    assert not [name for name in vars(optimizer) if name.startswith("_amp")]
    for net, each in ((model, optimizer), (reference, plain)):
        each.zero_grad()
        net(batch()).square().mean().backward()
        each.step()
    scheduler.step()
    assert_close(list(model.parameters()), list(reference.parameters()), atol=0, rtol=0)


def test_disable_casts_nests_and_survives_an_exception():
    def forward(h):
        x = torch.eye(4)
        with pytest.raises(KeyError), amp.disable_casts():
            with amp.disable_casts():
                pass
            paused = (x @ x).dtype
            raise KeyError
        return paused, (x @ x).dtype

    assert wrap(Runs(forward), "O1")(batch()) == (torch.float32, torch.float16)


@pytest.mark.parametrize(
    ("level", "half"), [("O0", torch.float32), ("O2", torch.float16), ("O5", torch.bfloat16)]
)
def test_functions_can_be_registered_after_initialize_at_any_level(level, half):
    wrap(mlp(), level)
    ops = types.SimpleNamespace(kind=lambda x: x.dtype)
    amp.register_float_function(ops, "kind")
    amp.register_half_function(ops, "kind")
    assert ops.kind(batch()) == half


def test_methods_and_custom_functions_can_be_registered():
    class Kind(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    class Layer(nn.Module):
        @amp.float_function
        def forward(self, x):
            return x.dtype

    wrap(mlp(), "O2")
    amp.register_float_function(Kind, "apply")
    amp.register_float_function(torch.Tensor, "sigmoid")
    x = batch().half()
    assert Kind.apply(x).dtype == x.sigmoid().dtype == Layer()(x) == torch.float32
    assert torch.Tensor.sigmoid(x).dtype == torch.float32
    assert wrap(Layer(), "O2")(x) == torch.float32


def test_the_handle_casts_accumulates_skips_and_can_be_turned_off(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the handle casts on the GPU when there is one")
    handle = amp.init()
    handle._default_scaler._loss_scale = 1024.0
    model = one_weight(device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for window in ([1.0, 2.0], [100.0, 1.0], [4.0]):
        optimizer.zero_grad()
        for gradient in window:
            with handle.scale_loss(loss_for(model, gradient), optimizer) as scaled:
                scaled.backward()
        optimizer.step()
    assert model.weight.item() == -7.0
    x = torch.ones(1, 1, device=device)
    assert model(x).dtype == torch.float16
    with pytest.warns(UserWarning, match="BCEWithLogitsLoss"):
        assert F.binary_cross_entropy(x.half() / 2, x).item() == pytest.approx(math.log(2))
    handle._deactivate()
    assert model(x).dtype == (x @ x).dtype == torch.float32


def test_a_wrapped_optimizer_gives_each_loss_its_own_scale(capsys):
    handle, model = amp.init(), one_weight(device="cuda" if torch.cuda.is_available() else "cpu")
    optimizer = handle.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=1.0), num_loss=2)
    for _ in range(2):
        optimizer.zero_grad()
        for weight in (0.25, 1.0):
            with optimizer.scale_loss(loss_for(model, 1.0) * weight) as scaled:
                scaled.backward()
        optimizer.step()
    assert model.weight.item() == -1.25
    assert "loss scaler 1 reducing loss scale to 32768.0" in capsys.readouterr().out


def test_a_disabled_handle_changes_nothing():
    handle, model = amp.init(enabled=False), one_weight()
    loss = loss_for(model, 1.0)
    optimizer = handle.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=1.0))
    with handle.scale_loss(loss, optimizer) as first, optimizer.scale_loss(loss) as second:
        assert first is second is loss
    assert (handle.is_active(), loss.dtype) == (False, torch.float32)
