"""Accumulating, unscaling and skipping."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from apex_compat import amp
from apex_compat._update import replicas
from apex_compat._update.readback import Readback
from apex_compat.optimizers import FusedAdam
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
)

LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])


@LEVELS
def test_an_exception_in_the_block_loses_nothing(level, device):
    model, optimizer = dynamic(one_weight(device=device), level)
    backward(loss_for(model, 1.0), optimizer)
    with pytest.raises(MemoryError), amp.scale_loss(loss_for(model, 8.0), optimizer) as scaled:
        scaled.backward()
        raise MemoryError
    backward(loss_for(model, 2.0), (optimizer,))
    optimizer.step()
    assert model.weight.item() == -3.0


def test_fp32_gradients_accumulate_in_place():
    model, optimizer = start(one_weight(), "O1")
    backward(loss_for(model, 1.0), optimizer)
    grad = model.weight.grad
    backward(loss_for(model, 2.0), optimizer)
    assert model.weight.grad is grad
    assert grad.item() == 3.0


def test_master_gradients_that_a_script_keeps_are_not_overwritten():
    model, optimizer = start(one_weight())
    kept = []
    for gradient, keep in ((1.0, lambda g: g), (2.0, lambda g: g.view(1)), (3.0, lambda g: g.data)):
        backward(loss_for(model, gradient), optimizer)
        kept.append(keep(master(optimizer).grad))
        optimizer.step()
    train(model, optimizer, 4.0, 5.0)
    assert [grad.item() for grad in kept] == [1.0, 2.0, 3.0]


def test_a_first_pass_with_delay_unscale_keeps_batchnorm_gradients():
    totals = []
    for delay in (False, True):
        model, optimizer = start(mlp(norm=True))
        backward(model(batch()).square().sum(), optimizer, delay_unscale=delay)
        backward(model(batch()).square().sum(), optimizer)
        totals.append(model[1].weight.grad)
    assert torch.equal(*totals)


@LEVELS
def test_a_step_after_only_delayed_passes_gets_unscaled_gradients(level):
    model, optimizer = dynamic(one_weight(), level)
    for gradient in (1.0, 2.0):
        backward(loss_for(model, gradient), optimizer, delay_unscale=True)
    optimizer.step()
    assert model.weight.item() == -3.0


@LEVELS
@pytest.mark.parametrize("last_is_checked", [False, True])
def test_an_overflow_in_a_pass_with_a_delayed_check_is_not_forgotten(level, last_is_checked):
    model, optimizer = dynamic(one_weight(), level)
    backward(loss_for(model, 100.0), optimizer, delay_overflow_check=True)
    backward(loss_for(model, 1.0), optimizer, delay_overflow_check=not last_is_checked)
    optimizer.step()
    assert (model.weight.item(), scale()) == (0.0, 512.0)


def test_delayed_passes_with_different_scales_add_up():
    model, optimizer = start(one_weight(), num_losses=2)
    amp._amp_state.loss_scalers[1]._loss_scale = 4.0
    backward(loss_for(model, 1.0), optimizer, delay_unscale=True)
    backward(loss_for(model, 2.0), optimizer, loss_id=1)
    assert master(optimizer).grad.item() == 3.0


@LEVELS
def test_model_zero_grad_cancels_a_skip(level):
    model, optimizer = dynamic(one_weight(), level)
    backward(loss_for(model, math.nan), optimizer)
    model.zero_grad()
    backward(loss_for(model, 1.0), optimizer)
    optimizer.step()
    assert model.weight.item() == -1.0


def test_a_second_step_does_not_apply_the_scaled_half_gradients():
    model, optimizer = start(one_weight())
    train(model, optimizer, 1.0)
    optimizer.step()
    assert model.weight.item() == -1.0


def test_another_optimizers_scaled_pass_is_not_taken_for_a_plain_backward():
    models = [one_weight(1.0), one_weight(1.0)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1.0) for model in models]
    amp.initialize(models, optimizers, opt_level="O2", loss_scale=128, verbosity=0)
    backward(loss_for(models[0], 1.0) + loss_for(models[1], 1.0), optimizers[0])
    optimizers[1].step()
    assert models[1].weight.item() == 1.0


def test_clipping_works_after_a_plain_backward():
    model, optimizer = start(one_weight())
    loss_for(model, 8.0).backward()
    nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
    optimizer.step()
    assert model.weight.item() == pytest.approx(-1.0, abs=1e-3)


@LEVELS
def test_optimizers_that_share_a_parameter_and_a_pass_both_get_its_gradient(level):
    model = one_weight()
    optimizers = [torch.optim.SGD(model.parameters(), lr=lr) for lr in (1.0, 0.25)]
    amp.initialize(model, optimizers, opt_level=level, loss_scale=128, verbosity=0)
    backward(loss_for(model, 1.0), optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert model.weight.item() == -1.25


def test_a_retained_graph_survives_the_scale_update():
    model, optimizer = dynamic(one_weight())
    with amp.scale_loss(loss_for(model, 1.0), optimizer) as scaled:
        scaled.backward(retain_graph=True)
    assert torch.autograd.grad(scaled, model.weight)[0].item() == 1024.0


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_parameters_that_no_kernel_covers_are_unscaled_too(dtype):
    model = one_weight()
    model.extra = nn.Parameter(torch.ones(3, 4, dtype=dtype)[:, ::2])
    model, optimizer = dynamic(model, "O1")
    for _ in range(2):
        backward(model.extra.real.sum() if dtype.is_complex else model.extra.sum(), optimizer)
    assert torch.equal(model.extra.grad, torch.full((3, 2), 2, dtype=dtype))


def test_a_scheduler_can_be_built_while_a_skip_is_pending():
    model, optimizer = dynamic(one_weight())
    backward(loss_for(model, math.inf), optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    scheduler.step()
    train(model, optimizer, 1.0)
    assert model.weight.item() == -0.5


def test_fused_adam_skips_and_prints_as_a_torch_optimizer_does(capsys, device):
    results = []
    for make in (FusedAdam, torch.optim.Adam):
        model, optimizer = dynamic(one_weight(device=device), make=make, lr=0.125, verbosity=1)
        train(model, optimizer, 1.0, 100.0, 2.0, 3.0)
        amp.state_dict()
        lines = [line for line in capsys.readouterr().out.splitlines() if "overflow" in line]
        results.append((master(optimizer).item(), lines))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-5)
    line = "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 512.0"
    assert results[0][1] == results[1][1] == [line]


def test_a_subclass_with_its_own_step_never_sees_a_bad_gradient():
    seen = []

    class Logging(FusedAdam):
        def step(self):
            seen.append(self.param_groups[0]["params"][0].grad.item())
            super().step()

    model, optimizer = dynamic(one_weight(), make=Logging)
    train(model, optimizer, 100.0, 1.0)
    assert (seen, model.weight.item()) == ([1.0], -1.0)


@pytest.mark.parametrize(("make", "expected"), [(FusedAdam, 0), (torch.optim.SGD, 1)])
def test_host_reads_per_step(make, expected, monkeypatch):
    """Here nothing arrives by itself, as on a GPU that is far behind, so every read is a wait."""
    reads = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._local_scalar_dense.default:
                reads.append(func)
            return func(*args, **(kwargs or {}))

    def step():
        optimizer.zero_grad()
        backward(model(batch()).square().mean(), optimizer)
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()

    model, optimizer = dynamic(mlp(norm=True), make=make, lr=1e-3)
    step()
    values = Readback.values
    monkeypatch.setattr(Readback, "ready", lambda self: False)
    monkeypatch.setattr(Readback, "values", lambda self: reads.append(self) or values(self))
    with Counting():
        for _ in range(3):
            step()
    assert len(reads) == 3 * expected


@LEVELS
def test_zero_grad_inside_the_block_drops_only_what_came_before(level):
    model, optimizer = dynamic(one_weight(), level)
    backward(loss_for(model, 100.0), optimizer)
    with amp.scale_loss(loss_for(model, 2.0), optimizer) as scaled:
        optimizer.zero_grad()
        scaled.backward()
    optimizer.step()
    assert model.weight.item() == -2.0


def test_without_masters_a_plain_pass_before_a_scaled_one_counts():
    model, optimizer = dynamic(one_weight(), "O1")
    loss_for(model, 1.0).backward()
    backward(loss_for(model, 2.0), optimizer)
    optimizer.step()
    assert model.weight.item() == -3.0


def test_clipped_leftovers_are_not_taken_for_plain_gradients():
    model, optimizer = start(one_weight())
    train(model, optimizer, 1.0)
    nn.utils.clip_grad_norm_(model.parameters(), 64.0)
    assert master(optimizer).grad is None


@LEVELS
def test_an_optimizers_getter_changes_nothing(level):
    class Scheduled(torch.optim.SGD):
        def get_lr(self):
            return self.param_groups[0]["lr"]

    model, optimizer = dynamic(one_weight(1.0), level, make=Scheduled)
    train(model, optimizer, math.inf)
    optimizer.get_lr()
    model.zero_grad()
    loss = model(torch.ones(1, 1, requires_grad=True)).sum()
    optimizer.get_lr()
    backward(loss, optimizer)
    optimizer.step()
    assert model.weight.item() == 0.0


def test_under_ddp_the_scale_ignores_a_ranks_own_loss(monkeypatch):
    """Other ranks see the overflow but not the loss, and all must keep one scale."""
    monkeypatch.setattr(replicas, "distributed", lambda: True)
    model, optimizer = dynamic(one_weight())
    wrapper = nn.Module()
    wrapper.module, wrapper.require_backward_grad_sync = model, True
    with pytest.warns(UserWarning, match="NaN or infinite"):
        train(model, optimizer, *[math.nan] * 6)
    assert scale() == 16.0


def test_a_step_that_the_script_has_wrapped_still_runs_and_sees_no_bad_gradient():
    model, seen = one_weight(), []
    optimizer = FusedAdam(model.parameters(), lr=1.0)
    inner = optimizer.step
    optimizer.step = functools.wraps(inner)(lambda: seen.append(inner()))
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=1024, verbosity=0)
    train(model, optimizer, 1.0, 100.0, 1.0)
    assert (len(seen), model.weight.item()) == (2, -2.0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler_does_not_make_a_fused_step_read_the_flag(scheduler_first, monkeypatch):
    model = one_weight()
    optimizer = FusedAdam(model.parameters(), lr=1.0)
    schedule = functools.partial(torch.optim.lr_scheduler.ExponentialLR, optimizer, 0.5)
    scheduler = schedule() if scheduler_first else None
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=1024, verbosity=0)
    scheduler = scheduler or schedule()
    for _ in range(2):
        train(model, optimizer, 1.0)
        scheduler.step()
        monkeypatch.setattr(Readback, "ready", lambda self: False)
        monkeypatch.setattr(Readback, "values", lambda self: pytest.fail("the host waited"))
    assert model.weight.item() == -1.5


def test_a_master_gradient_that_the_script_keeps_outlives_later_steps(device):
    model, optimizer = start(one_weight(device=device))
    kept = []
    for gradient in (1.0, 2.0, 3.0):
        optimizer.zero_grad()
        backward(loss_for(model, gradient), optimizer)
        kept.append(master(optimizer).grad.view(-1))
        optimizer.step()
    assert torch.cat(kept).tolist() == [1, 2, 3]
