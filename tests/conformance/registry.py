"""The scenarios. Each takes the package, an opt level and a device, and returns a trace."""

import types
from pathlib import Path

from tests.conformance.support import (
    classify,
    dtype,
    dtypes,
    inputs_for,
    layout,
    sgd,
    train,
    watch_layers,
)

CHECKPOINTS = Path(__file__).parent / "checkpoints"
ALL = ("O0", "O1", "O2", "O3")
MIXED = ("O1", "O2")
MANUAL = ("fp16",)  # stands in for the opt level where amp.initialize is not called
SCENARIOS = {}


def scenario(levels, *, inexact=(), precision=None):
    """Register a scenario.

    ``inexact`` names levels where a correct package may round differently from apex, so that
    ``--exact`` does not apply. ``precision`` maps a level to the one whose tolerance it takes,
    for overrides that change the arithmetic.
    """

    def register(function):
        SCENARIOS[function.__name__] = types.SimpleNamespace(
            run=function, levels=levels, inexact=inexact, precision=precision or {}
        )
        return function

    return register


def start(pkg, level, model, make_optimizer=sgd, **options):
    options.setdefault("verbosity", 0)
    model, optimizer = pkg.amp.initialize(model, make_optimizer(model), opt_level=level, **options)
    return pkg.amp, model, optimizer


def train_and_describe(amp, model, optimizer, level, steps=5, loss_of=classify):
    """Train, adding every dtype fact that holds at this level to the trace."""
    facts = {"layer_outputs": watch_layers(model)}

    def note_grads():
        facts["model_grads"] = dtypes(p.grad for p in model.parameters())
        facts["master_grads"] = dtypes(p.grad for p in amp.master_params(optimizer))

    trace = train(amp, model, optimizer, steps, loss_of=loss_of, each=note_grads)
    if level != "O1" and model.input_shape:
        facts["output"] = dtype(model(inputs_for(model, 0)))
    return {**layout(amp, model, optimizer), **facts, **trace}
