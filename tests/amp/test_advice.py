"""Training that cannot work is told so once. Healthy scripts that look alike are not."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from apex_compat import amp, fp16_utils, optimizers
from tests.training import Runs, backward, batch, dynamic, loss_for, mlp, one_weight, start, train

STEPS = 45


def loop(level="O2", inside=None, after=None, before=None, device="cpu", **options):
    model, optimizer = start(mlp(device), level, lr=0.01, loss_scale=4096.0, **options)
    for _ in range(4):
        optimizer.zero_grad()
        before and before(model, optimizer)
        with amp.scale_loss(model(batch(device)).square().mean(), optimizer) as scaled:
            scaled.backward()
            inside and inside(model, optimizer)
        after and after(model, optimizer)
        optimizer.step()


def clip_masters(model, optimizer):
    nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.1)


def clip_model(model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def average(model, optimizer):
    for param in model.parameters():
        param.grad /= 8


def plain(model, optimizer):
    model(batch(model[0].weight.device)).sum().backward()


def attack_then_zero(model, optimizer):
    plain(model, optimizer)
    model.zero_grad(set_to_none=False)


def penalty(model, optimizer):
    torch.autograd.grad(model(batch(model[0].weight.device)).sum(), list(model.parameters()))


def clip_between_delayed_passes(device):
    model, optimizer = start(mlp(device), "O1", lr=0.01, loss_scale=4096.0)
    for delay in (True, True, True, False):
        backward(model(batch(device)).square().mean(), optimizer, delay_unscale=delay)
        clip_model(model, optimizer)


def log_of_softmax(device):
    model, optimizer = dynamic(Runs(lambda h: h.softmax(1).log()).to(device), "O2")
    x, target = torch.tensor([[0.0, 0, 0, -25]], device=device), torch.tensor([0], device=device)
    for _ in range(STEPS):
        optimizer.zero_grad()
        backward(F.nll_loss(model(x), target), optimizer)
        optimizer.step()


def with_a_copy(use):
    def run(device):
        model, optimizer = start(one_weight(1.0, device), lr=0.01)
        twin = copy.deepcopy(model).eval()
        for _ in range(STEPS):
            train(model, optimizer, 1.0)
            use(twin, model)
            loss_for(twin, 1.0)

    return run


def average_parameters(twin, model):
    for mean, param in zip(twin.parameters(), model.parameters(), strict=True):
        mean.data.mul_(0.9999).add_(param.data, alpha=0.0001)


def average_state_dict(twin, model):
    for mean, value in zip(twin.state_dict().values(), model.state_dict().values(), strict=True):
        mean.lerp_(value, 0.5)


def load_and_compare(twin, model):
    twin.load_state_dict(model.state_dict())
    sum((a - b).norm() for a, b in zip(twin.parameters(), model.parameters(), strict=True))


def edit_and_load(twin, model):
    state = twin.state_dict()
    state["weight"].mul_(0.5)
    twin.load_state_dict(state)


def train_the_copy(twin, model):
    optimizer = torch.optim.SGD(list(twin.parameters()), lr=0.01)
    train(twin, optimizer, 1.0)


def optimizer_of_a_copy(device):
    model = one_weight(device=device)
    optimizer = torch.optim.SGD(copy.deepcopy(model).parameters(), lr=1.0)
    train(*amp.initialize(model, optimizer, opt_level="O1", verbosity=0), 0.5, 0.5)


def flat_buffer(device):
    model, flat = one_weight(device=device), nn.Parameter(torch.ones(1, device=device))
    model.weight.data = flat.data.view(1, 1)
    amp.initialize(model, torch.optim.SGD([flat], lr=1.0), opt_level="O3", verbosity=0)


def optimize_the_input(device):
    model, x = one_weight(1.0, device), torch.ones(1, 1, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([x], lr=0.1)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=8, verbosity=0)
    backward(model(x).sum(), optimizer)
    optimizer.step()


def second_initialize(uses_the_first, **options):
    def run(device):
        first = dynamic(one_weight(device=device))
        second = start(one_weight(device=device), **options)
        for pair in (first, first, second) if uses_the_first else (second,):
            train(*pair, 0.5)

    return run


def in_loop(*arguments, **hooks):
    return lambda device: loop(*arguments, device=device, **hooks)


MISTAKES = {
    "clipping in the block at O1": (in_loop("O1", inside=clip_masters), "still multiplied"),
    "clipping the model in the block": (in_loop("O1", inside=clip_model), "still multiplied"),
    "clipping in the block at O2": (in_loop(inside=clip_masters), "still multiplied"),
    "clipping delayed gradients": (clip_between_delayed_passes, "still multiplied"),
    "clipping the model at O2": (in_loop(after=clip_model), "amp.master_params"),
    "a plain pass before": (in_loop(before=plain), "plain backward"),
    "a plain pass after": (in_loop(after=plain), "plain backward"),
    "gradients that are always NaN": (log_of_softmax, "Lowering the loss scale does not help"),
    "an average of parameters": (with_a_copy(average_parameters), "round away"),
    "an average of state dicts": (with_a_copy(average_state_dict), "state_dict"),
    "an optimizer of a copy": (optimizer_of_a_copy, "none of the model's weights"),
    "a flat buffer": (flat_buffer, "none of the model's weights"),
    "another kind of scale": (second_initialize(True, loss_scale=1.0), "no loss scale"),
    "amp turned off": (second_initialize(True, enabled=False), "no loss scale"),
}
HEALTHY = {
    "clipping after the block": in_loop(after=clip_masters),
    "clipping the model at O1": in_loop("O1", after=clip_model),
    "averaging in the block": in_loop(inside=average),
    "zeroing the model in place": in_loop(after=lambda m, o: m.zero_grad(set_to_none=False)),
    "a plain pass at O1": in_loop("O1", after=plain),
    "a plain pass that is zeroed": in_loop(before=attack_then_zero),
    "autograd.grad": in_loop(before=penalty, after=penalty),
    "a frozen teacher": with_a_copy(lambda twin, model: next(twin.parameters()).device),
    "a snapshot that is saved": with_a_copy(lambda twin, model: twin.state_dict()),
    "a target network": with_a_copy(load_and_compare),
    "a state dict that is edited and loaded": with_a_copy(edit_and_load),
    "a copy that trains": with_a_copy(train_the_copy),
    "an optimizer of the input": optimize_the_input,
    "a second run": second_initialize(False, loss_scale=1.0),
}


def warnings_of(script, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        script(*arguments)
    return [str(each.message) for each in caught if "apex_compat" in str(each.message)]


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_once(name, device):
    script, phrase = MISTAKES[name]
    (message,) = warnings_of(script, device)
    assert phrase in message


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_gets_no_warning(name, device):
    assert warnings_of(HEALTHY[name], device) == []


@pytest.mark.parametrize("wrapper", [fp16_utils.FP16_Optimizer, optimizers.FP16_Optimizer])
def test_an_fp16_optimizer_is_in_the_report_and_says_that_bf16_cannot_act(wrapper, monkeypatch):
    def run():
        model = one_weight().half()
        optimizer = wrapper(
            optimizers.FusedAdam(model.parameters()), dynamic_loss_scale=True, verbose=False
        )
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.backward(model(torch.ones(1, 1).half()).sum())
            optimizer.step()

    monkeypatch.setenv("APEX_COMPAT_BF16", "1")
    (message,) = warnings_of(run)
    report = amp.report()
    assert "--bf16" in message and ".bfloat16()" in message
    assert (report.steps, report.skipped_steps, report.scales[0][-1][1]) == (3, 1, 32768.0)


def test_bf16_says_that_it_leaves_o3(monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_BF16", "1")
    assert warnings_of(start, one_weight(), "O2") == []
    assert "this is O3" in warnings_of(start, one_weight(), "O3")[0]
