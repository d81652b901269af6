"""Keeping masters and model in step, and the life cycle around them."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from apex_compat import amp
from apex_compat._kernels.lists import layouts
from apex_compat._update.checkpoint import KEY
from apex_compat._update.parameters import Parameters
from apex_compat.optimizers import FusedAdam
from tests.training import backward, batch, dynamic, loss_for, master, mlp, one_weight, start, train

OPTIMIZERS = pytest.mark.parametrize("make", [torch.optim.Adam, FusedAdam])

EDITS = {
    "load_state_dict": lambda model, opt: model.load_state_dict(
        {"weight": torch.full((1, 1), 4.0)}
    ),
    "weight.data in place": lambda model, opt: model.weight.data.fill_(4.0),
    "weight.data replaced": lambda model, opt: setattr(
        model.weight, "data", torch.full_like(model.weight, 4.0)
    ),
    "master in place": lambda model, opt: opt.param_groups[0]["params"][0].detach().fill_(4.0),
    "master.data": lambda model, opt: master(opt).data.fill_(4.0),
    "master.data, unannounced": lambda model, opt: opt.param_groups[0]["params"][0].data.fill_(4.0),
}


@OPTIMIZERS
@pytest.mark.parametrize("edit", EDITS)
def test_a_late_edit_of_either_side_survives_the_next_step(make, edit, device):
    model, optimizer = start(one_weight(device=device), make=make, lr=0.25)
    train(model, optimizer, *[1.0] * 37)
    EDITS[edit](model, optimizer)
    if "unannounced" not in edit:
        assert loss_for(model, 1.0).item() == 4.0
    train(model, optimizer, 1.0)
    assert model.weight.item() == 3.75


def test_an_edit_of_one_element_leaves_the_others_their_precision():
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    model, optimizer = start(model, lr=2**-14)
    backward(model(torch.ones(1, 2)).sum(), optimizer)
    optimizer.step()
    model.weight.data[0, 0] = 0
    optimizer.step()
    assert master(optimizer).tolist() == [[0.0, 1 - 2**-14]]


def test_looking_at_the_masters_keeps_a_graph_valid():
    model, optimizer = start(mlp())
    optimizer.zero_grad()
    first = model(batch()).sum()
    list(amp.master_params(optimizer))
    backward(first + model(batch()).sum(), optimizer)
    assert list(amp.master_params(optimizer))[-1].grad.tolist() == [12.0, 12.0]


def test_a_parameter_unfrozen_later_gets_a_master():
    model, optimizer = start(one_weight().requires_grad_(False))
    optimizer.zero_grad()
    assert master(optimizer) is model.weight
    model.requires_grad_()
    train(model, optimizer, 1.0)
    assert (master(optimizer).dtype, model.weight.item()) == (torch.float32, -1.0)


def test_a_parameter_cannot_be_added_twice():
    model, optimizer = start(one_weight())
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": model.parameters()})
    assert len(optimizer.param_groups) == 1


def test_a_head_added_after_initialize_trains():
    model, optimizer = start(mlp(), lr=0.5)
    model(batch())
    model[2] = nn.Linear(8, 2)
    optimizer.param_groups[0]["params"] += model[2].parameters()
    before = model[2].bias.detach().clone()
    backward(model(batch()).sum(), optimizer)
    optimizer.step()
    assert_close(model[2].bias.detach(), before - 3)


def fit(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        backward(1e-4 * model(batch()).square().mean(), optimizer)
        optimizer.step()
    return [p.detach().clone() for p in amp.master_params(optimizer)]


@OPTIMIZERS
@pytest.mark.parametrize("model_first", [True, False])
def test_a_resume_is_exact_in_either_order(make, model_first):
    model, optimizer = dynamic(mlp(norm=True), make=make, lr=1e-4)
    fit(model, optimizer, 3)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    expected = fit(model, optimizer, 3)
    model, optimizer = dynamic(mlp(norm=True), make=make, lr=1e-4)
    loads = [lambda: model.load_state_dict(saved[0]), lambda: optimizer.load_state_dict(saved[1])]
    for load in loads if model_first else reversed(loads):
        load()
    assert_close(fit(model, optimizer, 3), expected, atol=0, rtol=0)


def test_loading_only_the_optimizer_leaves_the_models_weights():
    model, optimizer = start(one_weight(1.0))
    saved = copy.deepcopy(optimizer.state_dict())
    model, optimizer = start(one_weight(5.0))
    optimizer.load_state_dict(saved)
    train(model, optimizer, 1.0)
    assert model.weight.item() == 4.0


@pytest.mark.parametrize("loaded_before", [True, False])
def test_state_from_an_fp32_run_never_passes_through_fp16(loaded_before):
    source = one_weight()
    plain = torch.optim.Adam(source.parameters())
    (loss_for(source, 1e-4)).backward()
    plain.step()
    plain.state[source.weight]["note"] = ["not a tensor", 3]
    model = one_weight()
    optimizer = torch.optim.Adam(model.parameters())
    if loaded_before:
        optimizer.load_state_dict(plain.state_dict())
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    if not loaded_before:
        optimizer.load_state_dict(plain.state_dict())
    state = optimizer.state_dict()["state"][0]
    assert state["exp_avg_sq"].item() == pytest.approx(1e-11, rel=1e-4)
    assert state["note"][1] == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.update(version=99),
        lambda entry: entry.pop("weights"),
        lambda entry: entry["weights"].update({0: torch.zeros(3)}),
        lambda entry: entry["weights"].update({7: torch.zeros(1, 1)}),
    ],
)
def test_damaged_masters_load_nothing(damage):
    _, optimizer = start(one_weight(1.0))
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 9.0
    damage(saved[KEY])
    with pytest.raises(ValueError, match="master"):
        optimizer.load_state_dict(saved)
    assert (optimizer.param_groups[0]["lr"], master(optimizer).item()) == (1.0, 1.0)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_converges_through_overflows(level, line_search):
    def lbfgs(params, lr):
        return torch.optim.LBFGS(params, lr, max_iter=5, line_search_fn=line_search)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(torch.ones(1, 1)), torch.full((1, 1), 3.0))
        backward(loss, optimizer)
        return loss

    model, optimizer = start(one_weight(), level, lbfgs, loss_scale="dynamic")
    for _ in range(6):
        optimizer.step(closure=closure)
    assert model.weight.item() == pytest.approx(3.0, abs=5e-3)


class Sam(torch.optim.Optimizer):
    """Sharpness-aware minimization as it is usually written: through .data, around another step."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base = torch.optim.SGD(self.param_groups, lr=lr)
        self.param_groups = self.base.param_groups

    def first_step(self):
        (p,) = self.param_groups[0]["params"]
        self.state[p]["old"] = p.data.clone()
        p.data.add_(0.5 * p.grad / (p.grad.norm() + 1e-12))
        self.zero_grad()

    def second_step(self):
        (p,) = self.param_groups[0]["params"]
        p.data = self.state[p]["old"]
        self.base.step()
        self.zero_grad()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_two_phase_optimizers_work_and_survive_an_overflow(level):
    model, optimizer = dynamic(one_weight(1.0), level, make=Sam, lr=0.25)
    for factor in (1e4, 1.0):
        for phase in (optimizer.first_step, optimizer.second_step):
            backward(loss_for(model, 1.0) ** 2 * factor, optimizer)
            phase()
    assert model.weight.item() == 1 - 0.25 * 3


def test_an_optimizer_wrapped_after_initialize_can_be_used_through_either():
    class Warmup:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self):
            self.optimizer.step()

    model, optimizer = dynamic(one_weight())
    wrapper = Warmup(optimizer)
    for gradient in (1.0, 100.0, 2.0):
        backward(loss_for(model, gradient), wrapper)
        wrapper.step()
    train(model, optimizer, 4.0)
    assert model.weight.item() == -7.0


@OPTIMIZERS
def test_nothing_outlives_a_dropped_model(make):
    def run():
        model, optimizer = dynamic(mlp(norm=True), make=make)
        fit(model, optimizer, 2)
        model(batch())
        tensors = [*model.parameters(), *model.buffers(), *amp.master_params(optimizer)]
        return list(map(weakref.ref, [model, optimizer, *tensors]))

    torch.optim.Adam([torch.zeros(1)])  # the first one imports parts of torch, which pins a frame
    references = run()
    gc.collect()
    assert [ref() for ref in references if ref() is not None] == []


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))]
)
@OPTIMIZERS
def test_a_copy_of_model_and_optimizer_trains_on(make, duplicate):
    model, optimizer = start(one_weight(1.0), make=make, lr=0.25)
    train(model, optimizer, 1.0, 1.0)
    twin, twins_optimizer = duplicate((model, optimizer))
    train(twin, twins_optimizer, 1.0)
    assert (model.weight.item(), twin.weight.item()) == (0.5, 0.25)


def test_masters_saved_by_hand_load_as_plain_data():
    _, optimizer = start(one_weight(3.0))
    file = io.BytesIO()
    torch.save(list(amp.master_params(optimizer)), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)[0].item() == 3.0


def test_an_optimizer_built_and_loaded_later_keeps_fp32_state():
    model, optimizer = start(one_weight(), make=torch.optim.Adam)
    train(model, optimizer, 2.0**-13)
    saved = copy.deepcopy(optimizer.state_dict())
    late = torch.optim.Adam(model.parameters())
    late.load_state_dict(saved)
    assert late.state[master(late)]["exp_avg_sq"].item() == pytest.approx(2.0**-26 / 1000)


def test_a_weight_that_moves_in_each_forward_rebuilds_nothing(device, monkeypatch):
    """As cuDNN's ``flatten_parameters`` moves those of a recurrent layer."""
    model, optimizer = start(one_weight(device=device), make=FusedAdam, lr=0.25)
    homes = []

    def move(module, _):
        homes.append(module.weight.data)
        module.weight.data = module.weight.data.clone()

    model.register_forward_pre_hook(move)
    train(model, optimizer, 1.0, 1.0)
    for owner, name in ((Parameters, "rebuild"), (layouts, "_inspect")):
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} ran"))
    train(model, optimizer, 1.0, 1.0)
    assert [home.item() for home in homes] + [model.weight.item()] == [0, -0.25, -0.5, -0.75, -1]
