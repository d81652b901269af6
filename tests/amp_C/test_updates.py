"""Three steps of each update function, against the fp64 rules."""

import pytest
import torch

from apex_compat import amp_C, fused_adam_cuda
from tests.optimizers import reference as ref

from .test_arithmetic import new_flag

OPTIONS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}
LR, BETAS, EPS, DECAY = OPTIONS.values()


class Tensors:
    def __init__(self, device):
        self.device, self.flag = device, new_flag(device)
        self.p, self.half = ref.parameters(device), ref.values(7, device, torch.float16)
        self.m, self.v, self.u = ([torch.zeros_like(p) for p in self.p] for _ in range(3))

    def steps(self, scale=1):
        for t in (1, 2, 3):
            yield t, [grad * scale for grad in ref.values(t, self.device)]

    def tensor(self, *numbers):
        tensor = torch.tensor(numbers, device=self.device)
        return tensor if tensor.is_floating_point() else tensor.int()

    def norms(self, tensors):
        return amp_C.multi_tensor_l2norm(0, self.flag, [tensors], True)

    def check(self, rule, copied=False, **options):
        ref.assert_near(self.p, ref.follow(rule, [1, 2, 3], **options))
        assert copied == all(map(torch.equal, self.half, (p.half() for p in self.p)))


@pytest.fixture
def x(kernel_device):
    return Tensors(kernel_device)


def test_sgd_multiplies_by_the_scale_and_obeys_the_flag(x):
    for t, g in x.steps(scale=8):
        for flag in (x.flag + 1, x.flag):
            scalars = (DECAY, 0.9, 0.3, LR, False, t == 1, False, 1 / 8)
            amp_C.multi_tensor_sgd(0, flag, [g, x.p, x.m, x.half], *scalars)
    x.check(ref.sgd, copied=True, lr=LR, weight_decay=DECAY, momentum=0.9, dampening=0.3)


@pytest.mark.parametrize(("mode", "correct"), [(0, 1), (1, 0)])
def test_adam_ignores_the_flag(x, mode, correct):
    for t, g in x.steps():
        scalars = (LR, *BETAS, EPS, t, mode, correct, DECAY)
        amp_C.multi_tensor_adam(0, x.flag + 1, [g, x.p, x.m, x.v], *scalars)
    x.check(ref.adam, adam_w_mode=mode, bias_correction=correct, **OPTIONS)


@pytest.mark.parametrize("master", [False, True])
def test_capturable_adam_unscales_in_place_and_obeys_the_flag(x, master):
    for t, g in x.steps(scale=8):
        scalars = (x.tensor(LR), *BETAS, EPS, x.tensor(t), 1, 1, DECAY, x.tensor(1 / 8))
        for flag in (x.flag + 1, x.flag):
            if master:
                lists = [g, x.half, x.m, x.v, x.p]
                amp_C.multi_tensor_adam_capturable_master(0, flag, lists, *scalars)
            else:
                amp_C.multi_tensor_adam_capturable(0, flag, [g, x.p, x.m, x.v], *scalars)
        ref.assert_near(g, ref.values(t), 0)
    x.check(ref.adam, copied=master, **OPTIONS)


def test_adagrad(x):
    for _, g in x.steps():
        amp_C.multi_tensor_adagrad(0, x.flag, [g, x.p, x.v], LR, EPS, 1, DECAY)
    x.check(ref.adagrad, lr=LR, eps=EPS, weight_decay=DECAY, adagrad_w_mode=True)


@pytest.mark.parametrize(("mode", "norm_type"), [(0, 2), (1, 0)])
def test_novograd_updates_its_norms(x, mode, norm_type):
    norms = x.tensor(0.0, 0.0, 0.0)
    for t, g in x.steps():
        scalars = (LR, *BETAS, EPS, t, 1, DECAY, 0, mode, norm_type)
        amp_C.multi_tensor_novograd(0, x.flag, [g, x.p, x.m], norms, *scalars)
    flags = {"init_zero": True, "grad_averaging": False, "reg_inside_moment": mode == 0}
    x.check(ref.novograd, norm_type=norm_type, **flags, **OPTIONS)


@pytest.mark.parametrize("of_2019", [False, True])
def test_lamb_applies_its_ratio_without_decay_only_in_the_form_of_2019(x, of_2019):
    for t, g in x.steps():
        last = (1.5,) if of_2019 else (x.norms(g)[0], 1.5, None)
        amp_C.multi_tensor_lamb(
            0, x.flag, [g, x.p, x.m, x.v], LR, *BETAS, EPS, t, 1, 0, 1, 1, *last
        )
    x.check(ref.lamb, max_grad_norm=1.5, use_nvlamb=of_2019, **OPTIONS | {"weight_decay": 0})
    assert x.flag.item() == 0


def test_lamb_mp_unscales_and_obeys_the_flag(x):
    for t, g in x.steps(scale=8):
        scalars = (x.tensor(LR), *BETAS, EPS, x.tensor(t), 1, DECAY, 1, 1, x.norms(g)[0])
        scalars += (x.tensor(8.0), False, x.tensor(0.0), x.tensor(1 / 8))
        for flag in (x.flag + 1, x.flag):
            amp_C.multi_tensor_lamb_mp(0, flag, [g, x.p, x.m, x.v, x.half], *scalars)
    x.check(ref.lamb, copied=True, **OPTIONS)


@pytest.mark.parametrize(("decay", "last"), [(DECAY, (DECAY,)), (0.0, (0.0, False)), (0.0, ())])
def test_lamb_in_two_stages(x, decay, last):
    for t, g in x.steps():
        norm = x.norms(g)[0] if last else x.norms(g)[0].item()
        scalars = (x.tensor(*[decay] * 3), t - 1, *BETAS, EPS, norm, 1.0)
        amp_C.multi_tensor_lamb_stage1_cuda(0, x.flag, [g, x.p, x.m, x.v, x.u], *scalars)
        norms = (x.norms(x.p)[1], x.norms(x.u)[1])
        amp_C.multi_tensor_lamb_stage2_cuda(0, x.flag, [x.p, x.u], *norms, LR, *last)
    x.check(ref.lamb, use_nvlamb=not last, **OPTIONS | {"weight_decay": decay})


@pytest.mark.parametrize("copied", [False, True])
def test_fused_adam_cuda_adam(x, copied):
    for t, grads in x.steps(scale=8):
        for p, half, m, v, g in zip(x.p, x.half, x.m, x.v, grads, strict=True):
            out = half if copied else torch.tensor([])
            fused_adam_cuda.adam(p, out, m, v, g.half(), LR, *BETAS, EPS, 8.0, t, 0, 1, DECAY)
    x.check(ref.adam_2019, copied=copied, eps_inside_sqrt=True, **OPTIONS)


def test_fused_adam_cuda_adam_mt(x):
    for t, g in x.steps():
        scalars = (LR, *BETAS, EPS, 1.0, t, 1, 1, DECAY)
        fused_adam_cuda.adam_mt(0, x.flag, [x.p, x.m, x.v, g, x.half], *scalars)
    x.check(ref.adam_2019, copied=True, **OPTIONS)
