"""The update rules in fp64, written from their formulas and sharing no code with the package.

Each takes lists of parameters, gradients and state dicts, and the number of the step.
"""

import math

import torch


def adam(ps, gs, states, t, *, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, **flags):
    c1, c2 = _corrections(betas, t, flags)
    decoupled = flags.get("adam_w_mode", True)
    for p, g, state in zip(ps, gs, states, strict=True):
        m, v = _moments(state, g if decoupled else g + weight_decay * p, betas)
        p -= lr * ((m / c1) / ((v / c2).sqrt() + eps) + decoupled * weight_decay * p)


def adam_2019(ps, gs, states, t, *, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, **flags):
    c1, c2 = _corrections(betas, t, flags)
    limit = flags.get("max_grad_norm", 0)
    clip = max((_norm(gs) + 1e-6) / limit, 1) if limit else 1
    for p, g, state in zip(ps, gs, states, strict=True):
        m, v = _moments(state, g / clip, betas)
        d = (v + eps).sqrt() if flags.get("eps_inside_sqrt") else v.sqrt() + eps
        p -= lr * math.sqrt(c2) / c1 * (m / d + weight_decay * p)


def sgd(ps, gs, states, t, *, lr, momentum=0, dampening=0, weight_decay=0, **flags):
    after = flags.get("wd_after_momentum", False)
    for p, g, state in zip(ps, gs, states, strict=True):
        g = g if after else g + weight_decay * p
        if momentum:
            state["b"] = momentum * state["b"] + (1 - dampening) * g if state else g
            g = g + momentum * state["b"] if flags.get("nesterov") else state["b"]
        p -= lr * (g + after * weight_decay * p)


def adagrad(ps, gs, states, t, *, lr, eps=1e-10, weight_decay=0.0, adagrad_w_mode=False):
    for p, g, state in zip(ps, gs, states, strict=True):
        g = g if adagrad_w_mode else g + weight_decay * p
        state["h"] = state.get("h", 0) + g * g
        p -= lr * (g / (state["h"].sqrt() + eps) + adagrad_w_mode * weight_decay * p)


def lamb(ps, gs, states, t, *, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01, **flags):
    c1, c2 = _corrections(betas, t, flags)
    decoupled, limit = flags.get("adam_w_mode", True), flags.get("max_grad_norm", 1.0)
    clip = max(_norm(gs) / limit, 1) if limit else 1
    for p, g, state in zip(ps, gs, states, strict=True):
        g = g / clip + (not decoupled) * weight_decay * p
        m, v = _moments(state, g, betas, flags.get("grad_averaging", True))
        u = (m / c1) / ((v / c2).sqrt() + eps) + decoupled * weight_decay * p
        trusted = (weight_decay or flags.get("use_nvlamb")) and p.any() and u.any()
        p -= lr * (p.norm() / u.norm() if trusted else 1) * u


def novograd(ps, gs, states, t, *, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, **flags):
    c1, c2 = _corrections(betas, t, flags)
    b1, b2 = betas
    b3 = 1 - b1 if flags.get("grad_averaging", True) else 1
    power = 2 if flags.get("norm_type", 2) == 2 else 1
    for p, g, state in zip(ps, gs, states, strict=True):
        size = g.norm() if power == 2 else g.abs().max()
        n = state.get("n", 0 if flags.get("init_zero") else size)
        state["n"] = (b2 * n**power + (1 - b2) * size**power) ** (1 / power)
        d = state["n"] / math.sqrt(c2) + eps
        if flags.get("reg_inside_moment"):
            state["m"] = b1 * state.get("m", 0) + b3 * (g / d + weight_decay * p)
            p -= lr * state["m"] / c1
        else:
            state["m"] = b1 * state.get("m", 0) + b3 * g
            p -= lr * (state["m"] / c1 / d + weight_decay * p)


def _corrections(betas, t, flags):
    return [1 - beta**t if flags.get("bias_correction", True) else 1 for beta in betas]


def _moments(state, g, betas, averaging=True):
    state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0] if averaging else 1) * g
    state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
    return state["m"], state["v"]


def _norm(tensors):
    return math.sqrt(sum(tensor.square().sum() for tensor in tensors))


SHAPES = [(7, 5), (1,), (2, 3, 2, 2)]


def values(seed, device="cpu", dtype=torch.float32):
    """A tensor of each shape. bf16 holds the values exactly, and fp16 even at a scale of 2**16."""
    generator = torch.Generator().manual_seed(seed)
    draws = [torch.randint(-63, 64, shape, generator=generator) for shape in SHAPES]
    return [((2 * draw + 1) / 256).to(device, dtype) for draw in draws]


def parameters(device="cpu", dtype=torch.float32):
    return [torch.nn.Parameter(value) for value in values(-1, device, dtype)]


def give_gradients(params, seed, scale=1):
    for param, grad in zip(params, values(seed), strict=True):
        param.grad = (grad * scale).to(param)


def follow(rule, seeds, **options):
    """The parameters after one step on the gradients of each seed."""
    params = values(-1, dtype=torch.float64)
    states = [{} for _ in params]
    for t, seed in enumerate(seeds, 1):
        rule(params, values(seed, dtype=torch.float64), states, t, **options)
    return params


def assert_near(params, expected, tolerance=2e-6):
    for param, wanted in zip(params, expected, strict=True):
        got = param.detach().cpu().double().view_as(wanted)
        torch.testing.assert_close(got, wanted.cpu().double(), rtol=tolerance, atol=tolerance)
