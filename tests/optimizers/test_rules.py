"""Each optimizer against its fp64 rule for 100 steps, on every backend."""

import io

import pytest
import torch

from apex_compat import amp, optimizers
from apex_compat.contrib import optimizers as contrib

from . import reference as ref

STEPS, OVERFLOWS, RESUME = 100, (0, 37), 60
DECAY = {"lr": 0.01, "weight_decay": 0.1}

MAIN = [
    (optimizers.FusedAdam, ref.adam, DECAY),
    (optimizers.FusedAdam, ref.adam, DECAY | {"capturable": True}),
    (optimizers.FusedAdam, ref.adam_2019, DECAY | {"max_grad_norm": 2.0}),
    (optimizers.FusedSGD, ref.sgd, DECAY | {"momentum": 0.9, "dampening": 0.3}),
    (optimizers.FusedAdagrad, ref.adagrad, DECAY),
    (optimizers.FusedLAMB, ref.lamb, DECAY),
    (optimizers.FusedMixedPrecisionLamb, ref.lamb, DECAY),
    (optimizers.FusedNovoGrad, ref.novograd, DECAY),
]
VARIANTS = [
    (optimizers.FusedAdam, ref.adam, DECAY | {"adam_w_mode": False, "bias_correction": False}),
    (contrib.FusedAdam, ref.adam_2019, DECAY | {"eps_inside_sqrt": True, "eps": 1e-3}),
    (optimizers.FusedSGD, ref.sgd, DECAY),
    (
        optimizers.FusedSGD,
        ref.sgd,
        DECAY | {"momentum": 0.8, "nesterov": True, "wd_after_momentum": True},
    ),
    (optimizers.FusedAdagrad, ref.adagrad, DECAY | {"adagrad_w_mode": True}),
    (contrib.FusedLAMB, ref.lamb, {"lr": 0.01, "weight_decay": 0, "max_grad_norm": 0}),
    (
        optimizers.FusedLAMB,
        ref.lamb,
        {"lr": 0.01, "weight_decay": 0, "use_nvlamb": True, "grad_averaging": False},
    ),
    (optimizers.FusedLAMB, ref.lamb, DECAY | {"adam_w_mode": False, "max_grad_norm": 2.0}),
    (
        optimizers.FusedNovoGrad,
        ref.novograd,
        DECAY | {"norm_type": 0, "init_zero": True, "reg_inside_moment": True, "betas": (0.9, 0.9)},
    ),
]


def cases(rows):
    ids = [
        f"{cls.__name__}-{'-'.join(sorted(set(options) - set(DECAY)))}" for cls, _, options in rows
    ]
    return pytest.mark.parametrize(("cls", "rule", "options"), rows, ids=ids)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weights = torch.nn.ParameterList(ref.parameters(device))

    def forward(self, seed, overflow=False):
        grads = ref.values(seed, self.weights[0].device)
        grads[1] *= torch.inf if overflow else 1
        return sum((w.float() * g).sum() for w, g in zip(self.weights, grads, strict=True))


class Alone:
    def __init__(self, cls, options, device):
        self.model = Model(device)
        self.optimizer = cls(self.model.parameters(), **options)

    def step(self, seed):
        if seed not in OVERFLOWS:
            self.model(seed).backward()
            self.optimizer.step()

    def results(self):
        return self.optimizer.param_groups[0]["params"]


class UnderAmp(Alone):
    def __init__(self, *args):
        super().__init__(*args)
        amp.initialize(self.model, self.optimizer, opt_level="O2", verbosity=0)

    def step(self, seed):
        with amp.scale_loss(self.model(seed, seed in OVERFLOWS), self.optimizer) as scaled:
            scaled.backward()
        self.optimizer.step()
        assert all(map(torch.equal, self.model.weights, (p.half() for p in self.results())))


class UnderGradScaler(Alone):
    def __init__(self, cls, options, device):
        super().__init__(cls, options, device)
        self.scaler = torch.amp.GradScaler(device)

    def step(self, seed):
        self.scaler.scale(self.model(seed, seed in OVERFLOWS)).backward()
        if seed % 2:
            self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update()


def train(setup, *args, resume=RESUME, steps=STEPS):
    run = setup(*args)
    for seed in range(steps):
        if seed == resume:
            weights, state = through_a_file((run.model.state_dict(), run.optimizer.state_dict()))
            run = setup(*args)
            run.model.load_state_dict(weights)
            run.optimizer.load_state_dict(state)
        run.step(seed)
        run.optimizer.zero_grad()
    return run


def check(run, rule, options):
    seeds = [seed for seed in range(STEPS) if seed not in OVERFLOWS]
    ref.assert_near(run.results(), ref.follow(rule, seeds, **options), 1e-5)
    saved = run.optimizer.state_dict()
    for holder in (*saved["param_groups"], *saved["state"].values()):
        assert int(holder.get("step", len(seeds))) == len(seeds)


@cases(MAIN + VARIANTS)
def test_alone(cls, rule, options, kernel_device):
    check(train(Alone, cls, options, kernel_device), rule, options)


@cases(MAIN)
def test_under_amp(cls, rule, options, kernel_device):
    check(train(UnderAmp, cls, options, kernel_device), rule, options)


@cases(MAIN)
@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_under_grad_scaler(cls, rule, options, kernel_device):
    check(train(UnderGradScaler, cls, options, kernel_device), rule, options)


@cases(MAIN)
@pytest.mark.parametrize("resume", [0, 1, 4])
def test_a_resume_is_exact(cls, rule, options, resume, device):
    straight = train(UnderAmp, cls, options, device, resume=None, steps=7).results()
    resumed = train(UnderAmp, cls, options, device, resume=resume, steps=7).results()
    assert all(map(torch.equal, straight, resumed))
