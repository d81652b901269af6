import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp
from apex_compat.amp import _amp_state
from tests.training import (
    backward,
    batch,
    dynamic,
    master,
    mlp,
    one_weight,
    scale,
    start,
    train,
    wrap,
)


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"opt_level": "O7"}, RuntimeError, "'O7'"),
        ({"opt_level": 2}, RuntimeError, "letter O"),
        ({"opt_level": "O4", "master_weights": False}, RuntimeError, "master_weights=False"),
        ({"patch_torch_functions": True}, RuntimeError, "patch_torch_functions=True"),
        ({"keep_batchnorm_fp32": "yes"}, AssertionError, "keep_batchnorm_fp32 must be"),
        ({"cast_model_type": torch.int8}, TypeError, "int8"),
        ({"cast_model_outputs": "half"}, TypeError, "'half'"),
        *(({"loss_scale": s}, ValueError, repr(s)) for s in (0, -1.0, math.inf, math.nan, "big")),
        ({"min_loss_scale": 8.0, "max_loss_scale": 4.0}, ValueError, "min_loss_scale=8.0"),
        ({"max_loss_scale": 0}, ValueError, "max_loss_scale"),
        ({"num_losses": 0}, ValueError, "num_losses is 0"),
        ({"verbosity": "loud"}, TypeError, "'loud'"),
        ({"optimizers": [object()]}, TypeError, "optimizers must be"),
    ],
)
def test_bad_options_are_named_and_change_nothing(options, error, phrase):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    attributes = set(vars(model)), set(vars(optimizer))
    with pytest.raises(error, match=phrase):
        amp.initialize(model, **{"optimizers": optimizer, "opt_level": "O2", **options})
    assert (set(vars(model)), set(vars(optimizer))) == attributes
    assert model[0].weight.dtype == torch.float32
    assert not hasattr(_amp_state, "opt_properties")


def test_a_bad_second_model_leaves_the_first_alone():
    good = mlp()
    with pytest.raises(RuntimeError, match=r"0\.weight is already torch\.float16"):
        wrap([good, mlp().half()], "O2")
    assert good[0].weight.dtype == torch.float32


def test_the_private_switches_let_objections_pass(capsys):
    _amp_state.allow_incoming_model_not_fp32 = True
    assert wrap(mlp().half(), "O2")(batch()).dtype == torch.float32
    _amp_state.hard_override = True
    amp.initialize(mlp(), opt_level="O1", master_weights=True)
    assert "Warning:  master_weights=True" in capsys.readouterr().out


def test_the_banner_lists_the_options_and_the_backend(capsys):
    amp.initialize(mlp(), opt_level="O2", loss_scale="64")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Selected optimization level O2:")
    assert [line for line in lines if line.startswith("loss_scale")] == [
        "loss_scale             : dynamic",
        "loss_scale             : 64.0",
    ]
    assert lines[-1].startswith("kernels                : compiled C++")


@pytest.mark.parametrize(("level", "weights"), [("O4", torch.float32), ("O5", torch.bfloat16)])
def test_bf16_levels_follow_fp32_at_a_scale_of_one(level, weights, device):
    reference = mlp(device, norm=True)
    model, optimizer = start(copy.deepcopy(reference), level, lr=0.1, loss_scale=None)
    plain = torch.optim.SGD(reference.parameters(), lr=0.1)
    seen = []
    model[0].register_forward_hook(lambda _m, _i, out: seen.append(out.dtype))
    for _ in range(3):
        plain.zero_grad(), optimizer.zero_grad()
        reference(batch(device)).square().mean().backward()
        backward(model(batch(device)).square().mean(), optimizer)
        plain.step(), optimizer.step()
    assert set(seen) == {torch.bfloat16}
    assert (model[0].weight.dtype, model[1].weight.dtype) == (weights, torch.float32)
    assert scale() == 1.0
    assert_close(model.state_dict(), reference.state_dict(), atol=2e-2, rtol=0)


def test_the_environment_can_turn_o2_into_o5(monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_BF16", "1")
    model = wrap(mlp(), "O2", cast_model_type=torch.float16)
    assert model[0].weight.dtype == torch.bfloat16
    assert _amp_state.opt_properties.opt_level == "O5"


def test_o0_gives_the_bits_of_plain_torch():
    torch.manual_seed(0)
    reference = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
    model, optimizer = start(copy.deepcopy(reference), "O0", torch.optim.Adam, 0.1, loss_scale=None)
    plain = torch.optim.Adam(reference.parameters(), lr=0.1)
    for _ in range(3):
        plain.zero_grad(), optimizer.zero_grad()
        reference(batch()).sin().sum().backward()
        backward(model(batch()).sin().sum(), optimizer)
        plain.step(), optimizer.step()
    assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)


def test_initializing_again_keeps_the_masters_precision_at_any_level():
    model, optimizer = start(one_weight(1.0), lr=2**-14)
    train(model, optimizer, 1.0)
    model, second = start(model, lr=2**-14)
    train(model, second, 1.0)
    assert master(second).item() == 1 - 2**-13
    amp.initialize(model, second, opt_level="O1", loss_scale=128, verbosity=0)
    train(model, second, 1.0)
    assert master(second) is model.weight
    assert model.weight.item() == 1 - 3 * 2**-14


def test_a_second_model_leaves_the_first_training():
    first, optimizer = start(one_weight())
    train(first, optimizer, 1.0)
    wrap(mlp(), "O1", loss_scale=4)
    train(first, optimizer, 2.0)
    assert (first.weight.dtype, first.weight.item()) == (torch.float16, -3.0)


@pytest.mark.parametrize("loss_id", [2, -3, "0", None])
def test_a_loss_id_out_of_range_is_named(loss_id):
    model, optimizer = start(mlp(), num_losses=2)
    with pytest.raises(IndexError, match="num_losses=2"):
        backward(model(batch()).sum(), optimizer, loss_id=loss_id)


@pytest.mark.parametrize(
    "damaged",
    [
        None,
        {"loss_scale": 4.0},
        {"loss_scale": 0.0, "unskipped": 0},
        {"loss_scale": math.nan, "unskipped": 0},
        {"loss_scale": 4.0, "unskipped": -1},
        {"loss_scale": 4.0, "unskipped": "many"},
    ],
)
def test_a_damaged_amp_state_loads_nothing(damaged):
    dynamic(mlp(), num_losses=2)
    before = amp.state_dict()
    with pytest.raises(ValueError, match="loss_scaler1"):
        amp.load_state_dict(
            {"loss_scaler0": {"loss_scale": 2.0, "unskipped": 5}, "loss_scaler1": damaged}
        )
    assert amp.state_dict() == before


def test_a_loaded_count_past_the_window_still_grows_the_scale():
    model, optimizer = dynamic(one_weight())
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 4.0, "unskipped": 5000}})
    train(model, optimizer, 1.0)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 8.0, "unskipped": 0}}
