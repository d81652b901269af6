"""Scenarios: the loss scale, shapes of training loop, optimizers and checkpoints."""

import copy
import importlib
import io

import torch
import torch.nn.functional as F
from torch import nn

from tests.conformance.registry import (
    ALL,
    CHECKPOINTS,
    MIXED,
    scenario,
    start,
)
from tests.conformance.support import (
    CLASSES,
    INF,
    NAN,
    adam,
    backward,
    bn_mlp,
    classify,
    dtypes,
    grid,
    inputs_for,
    layout,
    mlp,
    new_trace,
    overflow_lines,
    prepare,
    scalers,
    sgd,
    step,
    train,
    updates,
)

# The loss scale


@scenario(ALL)
def static_scale(pkg, level, device):
    """A static scale never moves, and nothing checks the gradients for overflow."""
    loss_scale = "128.0" if level in ("O0", "O2") else 128
    amp, model, optimizer = start(pkg, level, bn_mlp(device), loss_scale=loss_scale)
    trace = train(amp, model, optimizer, 4)
    backward(trace, amp, classify(model, 4), optimizer, (model[3].bias, INF))
    step(trace, optimizer)
    trace["final_scale"] = amp.state_dict()["loss_scaler0"]["loss_scale"]
    return trace


@scenario(ALL)
def injected_overflow(pkg, level, device):
    """One bad element anywhere skips the step, spares Adam's state and halves the scale."""
    amp, model, optimizer = start(
        pkg, level, bn_mlp(device), adam, loss_scale="dynamic", verbosity=1
    )
    faults = {
        0: (model[0].weight, INF),
        3: (model[3].bias, NAN),
        4: (model[1].weight, -INF),
    }
    with overflow_lines() as printed:
        trace = train(amp, model, optimizer, 8, faults=faults)
    adam_steps = [int(entry["step"]) for entry in optimizer.state_dict()["state"].values()]
    return {**trace, "printed": printed, "adam_steps": adam_steps, "amp": scalers(amp)}


@scenario(("O1", "O2", "O3"))
def natural_overflow(pkg, level, device):
    """The output gradient is 12, so the scale backs off to 4096. verbosity=0 prints nothing."""
    model = prepare(nn.Sequential(nn.Linear(8, CLASSES)), device)
    amp, model, optimizer = start(pkg, level, model, lambda m: sgd(m, 2**-8), loss_scale="dynamic")
    x = grid((1, 8), 0, device)
    with overflow_lines() as printed:
        trace = train(amp, model, optimizer, 7, loss_of=lambda m, i: m(x).float().sum() * 12)
    return {**trace, "printed": printed, "amp": scalers(amp)}


@scenario(MIXED)
def scale_growth(pkg, level, device):
    """The 2000th clean pass in a row doubles the scale; an overflow restarts the count."""
    amp, model, optimizer = start(pkg, level, mlp(device))
    trace = {"fresh": scalers(amp)}
    for name, faults in (("clean", None), ("interrupted", {2: (model[0].bias, INF)})):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 1997}})
        trace[name] = {**train(amp, model, optimizer, 5, faults=faults), "amp": scalers(amp)}
    return trace


@scenario(MIXED)
def scale_limits(pkg, level, device):
    """The ceiling caps the first scale and growth. At the floor, steps are still skipped."""
    amp, model, optimizer = start(
        pkg, level, mlp(device), min_loss_scale=256.0, max_loss_scale=1024.0
    )
    faults = dict.fromkeys((1, 2, 3, 4), (model[2].weight, INF))
    trace = {"floor": train(amp, model, optimizer, 6, faults=faults)}
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 1999}})
    trace["ceiling"] = train(amp, model, optimizer, 2)
    return {**trace, "amp": scalers(amp)}


# Loop shapes


def accumulate(pkg, level, device, option=None, bad_pass=4):
    """Four steps of three passes each. ``option`` is set on all but the last pass of a step."""
    amp, model, optimizer = start(pkg, level, bn_mlp(device))
    trace = new_trace()
    for i in range(12):
        if i % 3 == 0:
            optimizer.zero_grad()
        last = i % 3 == 2
        fault = (model[3].weight, INF) if i == bad_pass and level in MIXED else None
        options = {option: not last} if option else {}
        backward(trace, amp, classify(model, i) / 3, optimizer, fault, **options)
        if last:
            step(trace, optimizer)
    if level in MIXED:
        trace["amp"] = scalers(amp)
    return {**trace, "~update": updates(model)}


@scenario(ALL)
def accumulation(pkg, level, device):
    """An overflow in a middle pass halves the scale at once and cancels the whole step."""
    return accumulate(pkg, level, device)


@scenario(ALL)
def accumulation_delay_unscale(pkg, level, device):
    """An overflow in a delayed pass is found by the last pass, the only one that is counted."""
    return accumulate(pkg, level, device, "delay_unscale")


@scenario(MIXED)
def accumulation_delay_overflow_check(pkg, level, device):
    """Passes with a delayed check are unscaled but not counted."""
    return accumulate(pkg, level, device, "delay_overflow_check", bad_pass=5)


@scenario(ALL)
def clipping(pkg, level, device):
    amp, model, optimizer = start(pkg, level, bn_mlp(device), lambda m: sgd(m, lr=1))
    norms = []

    def clip():
        norms.append(nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.125).item())

    return {**train(amp, model, optimizer, 5, each=clip), "~grad_norm": norms}


@scenario(MIXED)
def zero_grad_styles(pkg, level, device):
    """The model or the optimizer may clear gradients, also after a skipped or abandoned step."""
    amp, model, optimizer = start(pkg, level, bn_mlp(device))
    styles = [model.zero_grad, optimizer.zero_grad, lambda: model.zero_grad(set_to_none=False)]
    trace = new_trace()
    backward(trace, amp, classify(model, 1), optimizer)
    optimizer.zero_grad()
    for i in range(10):
        loss = classify(model, i)
        styles[i % 3]()
        fault = (model[0].weight, NAN) if i in (2, 4, 6) else None
        backward(trace, amp, loss, optimizer, fault)
        step(trace, optimizer)
    return {**trace, "~update": updates(model)}


@scenario(ALL)
def gan(pkg, level, device):
    """Two models, two optimizers and three losses, each loss with a scale of its own."""
    amp = pkg.amp
    models = [mlp(device, 4, 8, seed=1), mlp(device, 8, 1, seed=2)]
    optimizers = [sgd(models[0], lr=2), sgd(models[1], lr=0.5)]
    (generator, critic), (generator_opt, critic_opt) = amp.initialize(
        models, optimizers, opt_level=level, num_losses=3, verbosity=0
    )

    def loss_of(samples, target):
        logits = critic(samples).float()
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target)) / 8

    faults = {}
    if level in MIXED:
        faults = {(1, 0): (critic[0].bias, INF), (2, 2): (generator[2].bias, INF)}
    trace = new_trace()
    for i in range(5):
        critic.zero_grad()
        loss = 3 * loss_of(inputs_for(critic, i) + 0.5, 1)
        backward(trace, amp, loss, critic_opt, faults.get((i, 0)), loss_id=0)
        fake = generator(inputs_for(generator, i))
        backward(trace, amp, loss_of(fake.detach(), 0), critic_opt, loss_id=1)
        step(trace, critic_opt)
        generator.zero_grad()
        backward(trace, amp, loss_of(fake, 1), generator_opt, faults.get((i, 2)), loss_id=2)
        step(trace, generator_opt)
    if level in MIXED:
        trace["amp"] = scalers(amp)
    return {**trace, "~generator": updates(generator), "~critic": updates(critic)}


@scenario(MIXED)
def one_loss_two_optimizers(pkg, level, device):
    """An overflow in either optimizer's gradients skips both and halves the scale once."""
    amp, model = pkg.amp, bn_mlp(device)
    model, optimizers = amp.initialize(
        model, [sgd(model[:2]), adam(model[3])], opt_level=level, verbosity=0
    )
    faults = {1: (model[0].weight, INF), 3: (model[3].bias, INF)}
    trace = new_trace()
    for i in range(6):
        backward(trace, amp, classify(model, i), optimizers, faults.get(i))
        for optimizer in optimizers:
            step(trace, optimizer)
            optimizer.zero_grad()
    return {**trace, "amp": scalers(amp), "~update": updates(model)}


# Optimizers


@scenario(ALL)
def frozen_params_and_add_param_group(pkg, level, device):
    """A frozen parameter stays put. A layer added to the optimizer later trains from then on."""
    model = bn_mlp(device)
    model[1].bias.requires_grad_(False)
    model[3].bias.requires_grad_(False)
    amp, model, optimizer = start(pkg, level, model, lambda m: sgd(m[1:], weight_decay=0.01))
    trace = {"before": train(amp, model, optimizer, 3)}
    model.zero_grad()
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.5})
    trace["after"] = train(amp, model, optimizer, 3, start=3)
    trace["groups"] = [
        {"lr": group["lr"], "trainable": dtypes(p for p in group["params"] if p.requires_grad)}
        for group in optimizer.param_groups
    ]
    return {**trace, "params": dtypes(model.parameters())}


@scenario(MIXED)
def lr_scheduler(pkg, level, device):
    """Schedulers made before and after initialize both work, across a skipped step."""
    model = mlp(device)
    optimizer = sgd(model, lr=1)
    early = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    model, optimizer = pkg.amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    late = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.75)
    trace = {**new_trace(), "lr": []}
    for i in range(6):
        optimizer.zero_grad()
        fault = (model[0].bias, INF) if i == 1 else None
        backward(trace, pkg.amp, classify(model, i), optimizer, fault)
        step(trace, optimizer)
        early.step()
        late.step()
        trace["lr"].append(optimizer.param_groups[0]["lr"])
    return {**trace, "~update": updates(model)}


@scenario(("O0", "O1", "O2"), inexact=("O0", "O2"))
def larc(pkg, level, device):
    """LARC is not a torch Optimizer, yet amp takes it as one."""
    wrap = importlib.import_module(f"{pkg.__name__}.parallel.LARC").LARC
    amp, model, optimizer = start(
        pkg, level, bn_mlp(device), lambda m: wrap(sgd(m, lr=0.5, weight_decay=0.01))
    )
    faults = {2: (model[0].weight, INF)} if level in MIXED else None
    trace = train(amp, model, optimizer, 6, faults=faults)
    return {**trace, "weight_decay": optimizer.param_groups[0]["weight_decay"]}


# Checkpoints


def first_half(pkg, level, device, make_optimizer):
    amp, model, optimizer = start(pkg, level, bn_mlp(device), make_optimizer)
    faults = {1: (model[0].weight, INF)} if level in MIXED else None
    train(amp, model, optimizer, 4, faults=faults)
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "amp": amp.state_dict(),
    }


def second_half(pkg, level, device, make_optimizer, file):
    checkpoint = torch.load(file, map_location=device, weights_only=True)
    amp, model, optimizer = start(pkg, level, bn_mlp(device), make_optimizer)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    amp.load_state_dict(checkpoint["amp"])
    trace = train(amp, model, optimizer, 4, start=4)
    if level in MIXED:
        trace["amp"] = scalers(amp)
    return {**layout(amp, model, optimizer), **trace}


@scenario(ALL, inexact=("O2",))
def save_and_resume(pkg, level, device):
    """The package's own checkpoint resumes, and also loads into plain float32 PyTorch."""
    checkpoint = first_half(pkg, level, device, adam)
    plain = bn_mlp(device)
    plain.load_state_dict(checkpoint["model"])
    adam(plain).load_state_dict(copy.deepcopy(checkpoint["optimizer"]))
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return {"~saved": updates(plain), **second_half(pkg, level, device, adam, file)}


@scenario(MIXED, inexact=("O2",))
def resume_from_apex(pkg, level, device):
    return second_half(pkg, level, device, adam, CHECKPOINTS / f"{level}_adam.pt")
