"""Scenarios: amp's interface, and fp16_utils."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.conformance.levels import describe
from tests.conformance.registry import CHECKPOINTS, MANUAL, scenario, start
from tests.conformance.support import (
    BATCH,
    INF,
    NAN,
    bn_mlp,
    classify,
    corrupted,
    dtype,
    dtypes,
    error_from,
    fingerprint,
    floats,
    grid,
    inputs_for,
    mlp,
    new_trace,
    overflow_lines,
    sgd,
    state_dtypes,
    step,
    targets_for,
    updates,
)

# The interface


@scenario(("O0", "O2"))
def initialize_returns(pkg, level, device):
    """Lists come back as lists, and models and optimizers are changed in place."""
    names, trace = {}, {}

    def name_of(value):
        return names.get(value, "a new object")

    for pick_models in (0, slice(1), slice(2)):
        for pick_optimizers in (None, 0, slice(1), slice(2)):
            models = [mlp(device), mlp(device)]
            optimizers = [sgd(models[0][0]), sgd(models[0][2])]
            names.update(
                zip(models + optimizers, ("model0", "model1", "opt0", "opt1"), strict=True)
            )
            arguments = [models[pick_models]]
            if pick_optimizers is not None:
                arguments.append(optimizers[pick_optimizers])
            call = f"initialize{describe(tuple(arguments), name_of)}"
            result = pkg.amp.initialize(*arguments, opt_level=level, verbosity=0)
            trace[call] = describe(result, name_of)
    return trace


@scenario(("O2",))
def errors(pkg, level, device):
    amp, model = pkg.amp, mlp(device)

    def attempt(phrase, models=None, optimizers=None, **options):
        models = mlp(device) if models is None else models
        options = {"opt_level": level, "verbosity": 0, **options}
        return error_from(lambda: amp.initialize(models, optimizers, **options), phrase)

    def scale_too_early():
        with amp.scale_loss(classify(model, 0), sgd(model)):
            pass

    trace = {
        "scale_loss first": error_from(scale_too_early, "amp.initialize"),
        "no such level": attempt("Unexpected optimization level", opt_level="O9"),
        "O1 cast": attempt("cast_model_type", opt_level="O1", cast_model_type=torch.half),
        "O1 batchnorm": attempt("keep_batchnorm_fp32", opt_level="O1", keep_batchnorm_fp32=True),
        "O1 master_weights": attempt("master_weights", opt_level="O1", master_weights=True),
        "O2 patch_torch_functions": attempt("patch_torch_functions", patch_torch_functions=True),
        "bad loss_scale": attempt("", loss_scale="large"),
        "half model": attempt(".half()", mlp(device).half()),
        "not a model": attempt("models must be", "model"),
        "not an optimizer": attempt("optimizers must be", optimizers="optimizer"),
        "register unknown": error_from(lambda: amp.register_half_function(torch, "nope"), "nope"),
    }
    start(pkg, level, model)
    trace["unexpected key"] = error_from(
        lambda: amp.load_state_dict({**amp.state_dict(), "extra": {}}), "extra"
    )
    return trace


class Runner(nn.Linear):
    """A model whose forward pass is whatever function it is handed."""

    def forward(self, function):
        self.result = function()


@scenario(("O1",))
def function_casts(pkg, level, device):
    """Decorated and registered functions get cast arguments once O1 is initialized."""
    amp, ops = pkg.amp, types.ModuleType("ops")

    def report(*args, **kwargs):
        return describe((args, kwargs))

    functions = {}
    for kind in ("half", "float", "promote"):
        functions[f"{kind}_function"] = getattr(amp, f"{kind}_function")(report)
        setattr(ops, kind, report)
        getattr(amp, f"register_{kind}_function")(ops, kind)
        functions[f"register_{kind}_function"] = lambda *a, k=kind, **kw: getattr(ops, k)(*a, **kw)
    x = grid((2,), 0, device)

    def call_all():
        return {
            name: {
                "mixed": function(x, [x.half(), x.half()], x.long(), 2, key=x.half()),
                "half only": function(x.half(), x.half()),
            }
            for name, function in functions.items()
        }

    trace = {"before initialize": call_all()}
    model = amp.initialize(Runner(2, 2).to(device), opt_level=level, verbosity=0)
    model(call_all)
    return {**trace, "inside the model": model.result, "outside the model": call_all()}


@scenario(("O1",))
def op_casts_and_disable_casts(pkg, level, device):
    amp, model, _ = start(pkg, level, Runner(2, 2).to(device))
    x = grid((1, 2, 2), 0, device)
    halved = amp.half_function(dtype)

    def probe():
        return {
            "linear": dtype(F.linear(x, model.weight, model.bias)),
            "conv1d": dtype(F.conv1d(x, x)),
            "matmul": dtype(torch.matmul(x, x)),
            "@": dtype(x @ x),
            "bmm": dtype(torch.bmm(x, x)),
            "relu": dtype(F.relu(x)),
            "half_function": halved(x),
        }

    def probe_around_a_pause():
        before = probe()
        with amp.disable_casts():
            paused = probe()
        return {"before": before, "paused": paused, "after": probe()}

    model(probe_around_a_pause)
    trace = {"pause inside the model": model.result}
    with amp.disable_casts():
        model(probe)
    return {**trace, "pause around the model": model.result}


# fp16_utils


def manual_setup(pkg, device, **options):
    model = bn_mlp(device)
    pkg.fp16_utils.convert_network(model, torch.float16)
    return model, pkg.fp16_utils.FP16_Optimizer(sgd(model), verbose=False, **options)


def manual_dynamic(pkg, device):
    arguments = {"init_scale": 1024.0, "scale_window": 3}
    return manual_setup(pkg, device, dynamic_loss_scale=True, dynamic_loss_args=arguments)


def classify_half(model, i):
    return F.cross_entropy(model(inputs_for(model, i).half()).float(), targets_for(model, i))


def manual_train(model, optimizer, steps, start=0, faults=None, max_norm=None):
    trace = {**new_trace(), "overflow": [], "~clip_result": []}
    for i in range(start, start + steps):
        optimizer.zero_grad()
        loss = classify_half(model, i)
        trace["scale"].append(optimizer.loss_scale)
        trace["~loss"].append(loss.item())
        with corrupted((faults or {}).get(i)):
            optimizer.backward(loss)
        trace["overflow"].append(bool(optimizer.overflow))
        if max_norm:
            trace["~clip_result"].append(float(optimizer.clip_master_grads(max_norm)))
        step(trace, optimizer)
    return {**trace, "~update": updates(model)}


@scenario(MANUAL)
def fp16_optimizer_static(pkg, level, device):
    model, optimizer = manual_setup(pkg, device, static_loss_scale=128.0)
    trace = {"masters": dtypes(optimizer.param_groups[0]["params"])}
    trace["plain"] = manual_train(model, optimizer, 3)

    optimizer.zero_grad()
    for i in (0, 1):
        optimizer.backward(classify_half(model, i), update_master_grads=False)
    optimizer.update_master_grads()
    (grads,) = optimizer.inspect_master_grad_data()
    trace["~two_losses"] = {
        name: fingerprint(floats(g)) for name, g in zip(model.initial, grads, strict=True)
    }

    def closure():
        optimizer.zero_grad()
        loss = classify_half(model, 2)
        optimizer.backward(loss)
        return loss

    optimizer.loss_scale = 32.0
    trace["closure"] = {"~loss": [optimizer.step(closure).item()], "~update": updates(model)}
    trace["state_dict_keys"] = sorted(optimizer.state_dict())
    return {**trace, "optimizer_state": state_dtypes(optimizer.state)}


@scenario(MANUAL)
def fp16_optimizer_dynamic(pkg, level, device):
    trace = {"default_scale": manual_setup(pkg, device, dynamic_loss_scale=True)[1].loss_scale}
    model, optimizer = manual_dynamic(pkg, device)
    faults = {1: (model[0].weight, INF), 2: (model[1].bias, NAN)}
    with overflow_lines() as printed:
        trace.update(manual_train(model, optimizer, 8, faults=faults, max_norm=0.25))
    return {**trace, "printed": printed}


@scenario(MANUAL)
def fp16_optimizer_resume_from_apex(pkg, level, device):
    """apex pickles its scaler object here, so that class name is mapped to the package's own."""
    model, optimizer = manual_dynamic(pkg, device)
    if torch.__version__ < "2.6":
        pytest.skip("safe_globals cannot rename a class yet")
    scaler = (type(optimizer.loss_scaler), "apex.amp.scaler.LossScaler")
    with torch.serialization.safe_globals([scaler]):
        checkpoint = torch.load(CHECKPOINTS / "fp16_optimizer.pt", device, weights_only=True)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    masters = optimizer.param_groups[0]["params"]
    trace = {"restored_masters": [fingerprint(floats(p)) for p in masters]}
    return {**trace, **manual_train(model, optimizer, 4, start=4)}


@scenario(MANUAL)
def fp16_utils_helpers(pkg, level, device):
    utils, trace = pkg.fp16_utils, {}
    for name, convert in {
        "network_to_half": utils.network_to_half,
        "FP16Model": utils.FP16Model,
        "BN_convert_float": lambda m: utils.BN_convert_float(m.half()),
        "convert_network": lambda m: utils.convert_network(m, torch.float16),
    }.items():
        model = convert(bn_mlp(device))
        x = grid((BATCH, 8), 0, device)
        output = model(x if name in ("network_to_half", "FP16Model") else x.half())
        state = {key: dtype(value) for key, value in model.state_dict().items()}
        trace[name] = {"state_dict": state, "output": dtype(output)}

    for flat in (False, True):
        model = mlp(device).half()
        params, masters = utils.prep_param_lists(model, flat_master=flat)
        optimizer, scaler = torch.optim.SGD(masters, lr=0.5), utils.LossScaler(64.0)
        for i in range(3):
            model.zero_grad()
            scaler.backward(classify_half(model, i))
            utils.model_grads_to_master_grads(params, masters, flat_master=flat)
            for master in masters:
                master.grad.div_(scaler.loss_scale)
            optimizer.step()
            utils.master_params_to_model_params(params, masters, flat_master=flat)
        trace[f"flat_master={flat}"] = {
            "masters": [[dtype(master), *master.shape] for master in masters],
            "~update": updates(model),
        }

    trace["DynamicLossScaler default"] = utils.DynamicLossScaler().loss_scale
    scaler = utils.DynamicLossScaler(init_scale=16.0, scale_factor=4.0, scale_window=2)
    trace["DynamicLossScaler"] = []
    for value in (0, 0, INF, 0, NAN, INF, -INF, 0, 0, 0):
        params[0].grad[0, 0] = value
        scaler.update_scale(scaler.has_overflow(params))
        trace["DynamicLossScaler"].append(scaler.loss_scale)
    trace["to_python_float"] = utils.to_python_float(torch.tensor([0.5], device=device))
    return trace
