"""Scenarios: each level at its defaults and with overrides."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.conformance.registry import ALL, MIXED, scenario, start, train_and_describe
from tests.conformance.support import (
    CLASSES,
    adam,
    bn_mlp,
    classify,
    dtype,
    dtypes,
    fingerprint,
    floats,
    grid,
    inputs_for,
    labels,
    mlp,
    prepare,
    sgd,
    train,
)

# Models at the default settings of each level


@scenario(ALL)
def mlp_sgd(pkg, level, device):
    return train_and_describe(*start(pkg, level, mlp(device)), level, steps=8)


@scenario(ALL)
def conv_batchnorm(pkg, level, device):
    layers = [nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
    model = prepare(nn.Sequential(*layers, nn.Linear(36, CLASSES)), device, (2, 5, 5))
    amp, model, optimizer = start(
        pkg, level, model, lambda m: sgd(m, nesterov=True, weight_decay=0.01)
    )
    trace = train_and_describe(amp, model, optimizer, level)
    trace["~running_mean"] = floats(model[1].running_mean)
    trace["~running_var"] = floats(model[1].running_var)
    with torch.no_grad():
        trace["~eval_output"] = fingerprint(floats(model.eval()(inputs_for(model, 0))))
    return trace


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, tokens, state):
        features, state = self.lstm(self.embed(tokens), state)
        return self.head(features), state


@scenario(ALL)
def lstm(pkg, level, device):
    """Integer inputs, and a recurrent state that leaves the model and comes back in."""
    model = prepare(Tagger(), device)
    if torch.device(device).type == "cpu":  # one weight buffer, as cuDNN has and apex's O1 needs
        weights = list(model.lstm.parameters())
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)
    state = (grid((1, 4, 8), 1, device), grid((1, 4, 8), 2, device))

    def loss_of(model, i):
        nonlocal state
        tokens = labels((4, 5), i % 3, device, classes=10)
        logits, state = model(tokens, tuple(part.detach() for part in state))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens.flatten() % CLASSES)

    amp, model, optimizer = start(pkg, level, model, lambda m: sgd(m, lr=2))
    trace = train_and_describe(amp, model, optimizer, level, loss_of=loss_of)
    if level != "O1":
        trace["recurrent_state"] = dtypes(state)
    return trace


@scenario(ALL)
def transformer_block(pkg, level, device):
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)
    model = prepare(nn.Sequential(block, nn.Flatten(), nn.Linear(24, CLASSES)), device, (3, 8))
    amp, model, optimizer = start(pkg, level, model, lambda m: adam(m, torch.optim.AdamW))
    return train_and_describe(amp, model, optimizer, level)


# What master weights and loss scaling are for


@scenario(ALL)
def updates_below_half_precision(pkg, level, device):
    """Steps of 1/8 of a float16 ulp add up in float32 weights or masters and vanish at O3."""
    model = nn.Sequential(nn.Linear(4, 1, bias=False)).to(device)
    nn.init.constant_(model[0].weight, 1.5)
    x = torch.ones(1, 4, device=device)
    amp, model, optimizer = start(pkg, level, model, lambda m: sgd(m, lr=2**-11, momentum=0))
    trace = {"model_weight": [], "master_weight": []}
    for _ in range(11):
        optimizer.zero_grad()
        with amp.scale_loss(model(x).float().sum() / 4, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        trace["model_weight"].append(floats(model[0].weight)[0])
        trace["master_weight"].append(floats(next(iter(amp.master_params(optimizer))))[0])
    return trace


@scenario(MIXED)
def gradients_below_half_range(pkg, level, device):
    """These gradients would flush to zero in float16 if the loss were not scaled."""
    amp, model, optimizer = start(pkg, level, mlp(device), lambda m: sgd(m, lr=2.0**18))
    return train(amp, model, optimizer, 4, loss_of=lambda m, i: classify(m, i) * 2.0**-20)


@scenario(ALL)
def gradients_seen_by_the_user(pkg, level, device):
    """Gradients are scaled inside the block. After it only O2's float16 ones still are."""
    amp, model, optimizer = start(pkg, level, bn_mlp(device), loss_scale=128.0)

    def grads(params):
        return {
            name: fingerprint(floats(p.grad)) for name, p in zip(model.initial, params, strict=True)
        }

    with amp.scale_loss(classify(model, 0).half(), optimizer) as scaled:
        scaled.backward()
        trace = {"scaled_loss": dtype(scaled), "~inside": grads(model.parameters())}
    trace["~model_after"] = grads(model.parameters())
    trace["~master_after"] = grads(amp.master_params(optimizer))
    return trace


# Overrides


@scenario(("O2", "O3"), precision={"O2": "O3"})
def override_keep_batchnorm_fp32(pkg, level, device):
    """The opposite of the level's default, as a bool and as a command-line string."""
    keep = level == "O3"
    return {
        repr(value): train_and_describe(
            *start(pkg, level, bn_mlp(device), keep_batchnorm_fp32=value), level, steps=3
        )
        for value in (keep, str(keep))
    }


@scenario(("O0", "O2", "O3"), precision={"O2": "O3"})
def override_master_weights(pkg, level, device):
    setup = start(pkg, level, bn_mlp(device), master_weights=level != "O2")
    return train_and_describe(*setup, level)


@scenario(("O0", "O2"), precision={"O0": "O3", "O2": "O0"})
def override_cast_model_type(pkg, level, device):
    cast_to = torch.float16 if level == "O0" else torch.float32
    return train_and_describe(*start(pkg, level, bn_mlp(device), cast_model_type=cast_to), level)


class Batch:
    """A user's batch class, which amp casts through its ``to`` method."""

    def __init__(self, data):
        self.data = data

    def to(self, dtype):
        return Batch(self.data.to(dtype))


def describe(value, leaf=dtype):
    """Spell out a nest of containers, with each tensor replaced by its dtype."""
    if isinstance(value, Batch):
        return f"Batch({dtype(value.data)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        items = ", ".join(describe(item, leaf) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return repr(value) if isinstance(value, (str, int, type(None))) else leaf(value)


class Echo(nn.Linear):
    def forward(self, *args, **kwargs):
        self.received = describe((args, kwargs))
        return args, kwargs


@scenario(ALL)
def input_and_output_casts(pkg, level, device):
    x = grid((2,), 0, device)
    trace = {}
    for cast_to in (None, torch.float16, torch.float32):
        model = pkg.amp.initialize(
            Echo(2, 2).to(device), opt_level=level, cast_model_outputs=cast_to, verbosity=0
        )
        output = model(x, [x.half(), (x.long(), x > 0)], "text", 3, None, by_name={"x": x})
        trace[f"cast_model_outputs={cast_to}"] = entry = {"received": model.received}
        if level != "O1" or cast_to is not None:
            entry["returned"] = describe(output)
            entry["other_returned"] = describe(model(x.double(), Batch(x)))
            entry["other_received"] = model.received
    return trace


@scenario(MIXED, precision={"O1": "O0", "O2": "O0"})
def disabled(pkg, level, device):
    """With enabled=False the level is ignored and training is plain float32."""
    model = bn_mlp(device)
    optimizer = sgd(model)
    returned = pkg.amp.initialize(model, optimizer, opt_level=level, enabled=False)
    loss = classify(model, 0)
    with pkg.amp.scale_loss(loss, optimizer) as scaled:
        trace = {"yields_the_loss_itself": scaled is loss}
    trace["returns_its_arguments"] = returned[0] is model and returned[1] is optimizer
    trace["model_alone"] = pkg.amp.initialize(model, enabled=False) is model
    return {**trace, **train_and_describe(pkg.amp, model, optimizer, "O0", steps=3)}
