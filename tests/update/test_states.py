"""The transitions that the seeded loops do not make, with values worked out by hand."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

from apex_compat import amp
from apex_compat.optimizers import FusedAdagrad, FusedAdam, FusedSGD
from tests.training import (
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

pytestmark = pytest.mark.filterwarnings("error:apex_compat")
LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])


def two_models(level, device="cpu", **options):
    models = [one_weight(device=device), one_weight(device=device)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1.0) for model in models]
    options = {"opt_level": level, "max_loss_scale": 1024, "verbosity": 0, **options}
    return amp.initialize(models, optimizers, **options)


@LEVELS
def test_a_step_inside_the_block_ends_it(level, device):
    model, optimizer = dynamic(one_weight(device=device), level)
    for gradient in (2.0, 100.0):
        optimizer.zero_grad()
        with amp.scale_loss(loss_for(model, gradient), optimizer) as scaled:
            scaled.backward()
            optimizer.step()
    assert (model.weight.item(), scale()) == (-2.0, 512.0)


@LEVELS
def test_nested_blocks_unscale_once(level, device):
    model, optimizer = dynamic(one_weight(device=device), level)
    with amp.scale_loss(loss_for(model, 1.0), optimizer) as outer:
        backward(loss_for(model, 2.0), optimizer)
        outer.backward()
    optimizer.step()
    assert model.weight.item() == -3.0


def test_nested_blocks_with_two_scales_are_refused_and_lose_nothing():
    model, optimizer = dynamic(one_weight(), num_losses=2)
    with amp.scale_loss(loss_for(model, 1.0), optimizer) as outer:
        outer.backward()
        with pytest.raises(RuntimeError, match="loss_id=1"):
            backward(loss_for(model, 2.0), optimizer, loss_id=1)
    optimizer.step()
    assert model.weight.item() == -1.0


@LEVELS
def test_delayed_gradients_follow_a_scale_that_another_optimizer_moves(level, device):
    (first, second), optimizers = two_models(level, device)
    backward(loss_for(first, 1.0), optimizers[0], delay_unscale=True)
    backward(loss_for(second, 100.0), optimizers[1])
    backward(loss_for(first, 2.0), optimizers[0])
    for optimizer in optimizers:
        optimizer.step()
    assert (first.weight.item(), second.weight.item(), scale()) == (-3.0, 0.0, 512.0)


@pytest.mark.parametrize("after_a_scaled_step", [False, True])
def test_gradients_that_are_assigned_by_hand_are_stepped(after_a_scaled_step):
    model, optimizer = start(one_weight())
    train(model, optimizer, *[0.0] * after_a_scaled_step)
    (model.weight.grad,) = torch.autograd.grad(loss_for(model, 2.0), model.weight)
    optimizer.step()
    assert model.weight.item() == -2.0


def test_a_plain_pass_is_told_from_the_leftovers_of_another_head():
    model, optimizer = start(nn.ModuleList([one_weight(), one_weight()]))
    backward(model[0](torch.ones(1, 1)).sum(), optimizer)
    optimizer.step()
    model[1](torch.ones(1, 1)).sum().backward()
    optimizer.step()
    assert [head.weight.item() for head in model] == [-1.0, -1.0]


@pytest.mark.parametrize("make", [torch.optim.SGD, FusedSGD])
@pytest.mark.parametrize("early", [False, True])
def test_step_hooks_may_edit_either_side(make, early, device):
    model = one_weight(device=device)
    optimizer = make(model.parameters(), lr=1.0)

    def add_hooks():
        optimizer.register_step_pre_hook(lambda *_: model.weight.data.add_(8) is None or None)
        optimizer.register_step_post_hook(lambda *_: model.weight.data.mul_(0.5))

    add_hooks() if early else None
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=1024, verbosity=0)
    None if early else add_hooks()
    train(model, optimizer, 2.0, math.inf, 1.0)
    assert model.weight.item() == ((8 - 2) / 2 + 8 - 1) / 2


def test_a_hook_may_clamp_the_masters():
    model, optimizer = start(one_weight())
    optimizer.register_step_post_hook(lambda o, *_: o.param_groups[0]["params"][0].data.clamp_(-1))
    train(model, optimizer, 4.0)
    assert model.weight.item() == -1.0


@pytest.mark.parametrize("make", [FusedAdam, FusedSGD, FusedAdagrad])
def test_without_master_gradients_a_step_is_the_same_and_they_come_on_request(make, kernel_device):
    def run(materialize):
        def build(params, lr):
            return make(params, lr=lr, materialize_master_grads=materialize)

        model, optimizer = dynamic(mlp(kernel_device, norm=True), make=build, lr=0.01)
        held, made, norms = optimizer.param_groups[0]["params"], [], []
        for step in range(4):
            optimizer.zero_grad()
            backward(model(batch(kernel_device)).square().mean() * (1, 1e6, 1, 1)[step], optimizer)
            made.append(held[0].grad is not None)
            if step == 2:
                norms.append(nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.01))
            optimizer.step()
        assert made == [materialize] * 4
        assert pickle.loads(pickle.dumps(optimizer)).materialize_master_grads is materialize
        return norms, held, list(model.parameters())

    torch.testing.assert_close(run(False), run(True), atol=0, rtol=0)


def test_calling_a_model_shows_only_its_own_masters_edits():
    (first, second), optimizers = two_models("O2")
    for optimizer in optimizers:
        master(optimizer).data.fill_(3.0)
    assert (loss_for(first, 1.0).item(), second.weight.item()) == (3.0, 0.0)


def test_two_optimizers_of_one_weight_keep_each_others_precision_and_edits():
    model = one_weight(1.0)
    optimizers = [torch.optim.SGD(model.parameters(), lr=lr) for lr in (0.25, 2**-14)]
    amp.initialize(model, optimizers, opt_level="O2", loss_scale=128, verbosity=0)
    for optimizer in optimizers * 2:
        optimizer.zero_grad()
        backward(loss_for(model, 1.0), optimizer)
        master(optimizer).data.sub_(0.125)
        optimizer.step()
    assert master(optimizers[0]).item() == 1 - 4 * 0.125 - 2 * 0.25 - 2 * 2**-14


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_with_masters_of_its_own(duplicate):
    model, optimizer = start(one_weight(1.0))
    train(model, optimizer, 0.0)
    twin = duplicate(model)
    twins_optimizer = torch.optim.SGD(twin.parameters(), lr=2**-14)
    train(twin, twins_optimizer, *[1.0] * 32)
    assert (master(twins_optimizer).item(), master(optimizer).item()) == (1 - 2**-9, 1.0)


@pytest.mark.parametrize("options", [{}, {"opt_level": "O0"}, {"enabled": False}])
def test_initializing_a_scratch_model_leaves_the_scale_alone(options):
    model, optimizer = dynamic(one_weight())
    for gradient in (100.0, 100.0):
        amp.initialize(one_weight(), verbosity=0, **options)
        train(model, optimizer, gradient)
    assert (master(optimizer).item(), scale()) == (-100.0, 512.0)


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_initializing_the_same_model_without_an_optimizer_keeps_its_masters(level):
    model, optimizer = start(one_weight(1.0), lr=2**-14)
    train(model, optimizer, 1.0)
    wrap(model, level)
    train(model, optimizer, 1.0)
    assert (master(optimizer).item(), scale()) == (1 - 2**-13, 128.0)


def test_an_optimizer_built_later_gets_the_scale_that_its_model_asked_for():
    _, earlier = start(one_weight(), loss_scale=4.0)
    model = wrap(one_weight(), "O2", loss_scale=64.0, num_losses=2)
    assert scale() == 4.0 and earlier
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with amp.scale_loss(loss_for(model, 1.0), optimizer, loss_id=1) as scaled:
        scaled.backward()
    assert (model.weight.grad.item(), scale(1)) == (64.0, 64.0)


@pytest.mark.gpu
def test_a_weight_that_moves_in_each_forward_keeps_its_master():
    class Flattens(nn.GRU):
        def forward(self, x):
            self.flatten_parameters()
            return super().forward(x)[0]

    model, optimizer = start(Flattens(4, 4).cuda(), lr=2**-20)
    optimizer.zero_grad()
    pairs, before = optimizer._amp_stash.stepper.params.pairs, master(optimizer).clone()
    for _ in range(2):
        backward(model(batch("cuda")).sum(), optimizer)
        optimizer.step()
    assert optimizer._amp_stash.stepper.params.pairs is pairs
    assert 0 < (master(optimizer) - before).abs().max() < 1e-4


@pytest.mark.gpu
def test_a_whole_step_replays_in_a_graph_and_its_scale_can_be_loaded():
    def step():
        backward(model(x).sum(), optimizer)
        optimizer.step()

    model, optimizer = dynamic(one_weight(device="cuda"), make=FusedSGD)
    x, graph = torch.ones(1, 1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0**16, "unskipped": 0}})
    for _ in range(3):
        graph.replay()
    assert (model.weight.item(), scale()) == (-3.0, 2.0**15)
