"""What the conformance scenarios leave out."""

import io
import pickle

import pytest
import torch
from torch import nn

from apex_compat import amp, fp16_utils
from apex_compat.fp16_utils import DynamicLossScaler, FP16_Optimizer, LossScaler
from tests.training import one_weight


def build(**options):
    half, full = one_weight().half(), one_weight()
    inner = torch.optim.SGD([half.weight, full.weight], lr=1.0)
    return half, full, FP16_Optimizer(inner, verbose=False, **options)


def loss_of(half, full, gradient):
    return (half.weight.float() + full.weight).sum() * gradient


def test_a_second_backward_accumulates_even_while_the_scale_grows():
    arguments = {"init_scale": 8.0, "scale_window": 1}
    half, full, optimizer = build(dynamic_loss_scale=True, dynamic_loss_args=arguments)
    for gradient in (1.0, 2.0):
        optimizer.backward(loss_of(half, full, gradient))
    optimizer.step()
    assert (half.weight.item(), full.weight.item(), optimizer.loss_scale) == (-3.0, -3.0, 32.0)


def test_a_closure_is_run_again_until_it_does_not_overflow():
    half, full, optimizer = build(dynamic_loss_scale=True)

    def closure():
        optimizer.zero_grad()
        optimizer.backward(loss_of(half, full, 4.0))

    optimizer.step(closure)
    assert (half.weight.item(), optimizer.loss_scale) == (-4.0, 8192.0)


@pytest.mark.parametrize("scaler", [LossScaler(64.0), DynamicLossScaler(64.0)])
def test_an_early_checkpoint_with_the_other_kind_of_scaler_loads(scaler):
    half, full, optimizer = build()
    file = io.BytesIO()
    torch.save({**optimizer.state_dict(), "loss_scaler": scaler}, file)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    optimizer.backward(loss_of(half, full, 1.0))
    assert half.weight.grad.item() == 64.0
    assert optimizer.loss_scaler.dynamic == isinstance(scaler, DynamicLossScaler)


def test_another_models_state_loads_nothing():
    *_, optimizer = build(static_loss_scale=4.0)
    other = FP16_Optimizer(
        torch.optim.SGD(nn.Linear(2, 2).half().parameters(), lr=1), verbose=False
    )
    with pytest.raises(ValueError, match=r"\[\[2, 2\], \[2\]\]"):
        optimizer.load_state_dict(other.state_dict())
    assert optimizer.loss_scale == 4.0


def test_it_refuses_pickling_and_amp():
    *_, optimizer = build()
    with pytest.raises(RuntimeError, match="state_dict"):
        pickle.dumps(optimizer)
    with pytest.raises(RuntimeError, match="FP16_Optimizer"):
        amp.initialize(one_weight(), optimizer)


def test_the_small_helpers():
    model = nn.Sequential(nn.Linear(1, 1))
    model.register_buffer("own", torch.ones(1))
    fp16_utils.convert_module(model, torch.float16)
    assert (model.own.dtype, model[0].weight.dtype) == (torch.float16, torch.float32)
    assert fp16_utils.tofp16()(torch.tensor([2049.0])).item() == 2048.0
    assert LossScaler(4).scale_gradient(None, (torch.ones(1),), None)[0].item() == 4.0
    model[0].weight.grad = torch.tensor([[3.0]])
    assert fp16_utils.clip_grad_norm(model.parameters(), 1.0).item() == 3.0
