import pytest
import torch

from apex_compat import optimizers
from apex_compat.contrib import optimizers as contrib

from . import reference as ref
from .test_rules import through_a_file

BERT = {"lr": 0.01, "weight_decay": 0.01, "max_grad_norm": 1.0}
WRAPPED = pytest.mark.parametrize(
    ("wrapper", "inner", "rule", "options"),
    [
        (optimizers.FP16_Optimizer, optimizers.FusedAdam, ref.adam_2019, BERT),
        (optimizers.FP16_Optimizer, optimizers.FusedAdam, ref.adam_2019, {"lr": 0.01, "eps": 0.1}),
        (contrib.FP16_Optimizer, contrib.FusedAdam, ref.adam_2019, BERT),
        (contrib.FP16_Optimizer, contrib.FusedSGD, ref.sgd, {"lr": 0.01, "momentum": 0.9}),
    ],
)


def train(optimizer, params, seed, overflow=False):
    optimizer.zero_grad()
    grads = ref.values(seed, params[0].device)
    loss = sum((p.float() * g).sum() for p, g in zip(params, grads, strict=True))
    optimizer.backward(loss * (torch.inf if overflow else 1))
    optimizer.step()


def masters_of(optimizer):
    flat = torch.cat([master.view(-1) for master in optimizer.param_groups[0]["params"]])
    return flat.split([value.numel() for value in ref.values(0)])


@WRAPPED
def test_follows_its_rule_through_an_overflow_and_a_resume(
    wrapper, inner, rule, options, kernel_device, capsys
):
    def build():
        params = ref.parameters(kernel_device, torch.float16)
        return params, wrapper(inner(params, **options), dynamic_loss_scale=True)

    params, optimizer = build()
    for seed in range(100):
        if seed == 60:
            saved = through_a_file(optimizer.state_dict())
            params, optimizer = build()
            optimizer.load_state_dict(saved)
        train(optimizer, params, seed, overflow=seed == 37)
    seeds = [seed for seed in range(100) if seed != 37]
    ref.assert_near(masters_of(optimizer), ref.follow(rule, seeds, **options), 1e-5)
    for param, master in zip(params, masters_of(optimizer), strict=True):
        assert torch.equal(param.view(-1), master.half())
    assert (optimizer.cur_scale, optimizer.cur_iter, optimizer.last_overflow_iter) == (
        2**15,
        100,
        37,
    )
    assert "Grad overflow on iteration 37" in capsys.readouterr().out


@WRAPPED
def test_fp32_parameters_beside_half_ones_are_updated_too(wrapper, inner, rule, options):
    params = ref.parameters(dtype=torch.float16)
    params[1].data = params[1].data.float()
    train(wrapper(inner(params, **options), static_loss_scale=128), params, 0)
    expected = ref.follow(rule, [0], **options)
    ref.assert_near(params, expected, 3e-4)
    ref.assert_near(params[1:2], expected[1:2])


def test_the_scale_doubles_a_window_after_the_last_overflow():
    params = ref.parameters()
    optimizer = optimizers.FP16_Optimizer(optimizers.FusedAdam(params), 1.0, True, verbose=False)
    optimizer.scale_window, scales = 2, []
    for seed in range(6):
        train(optimizer, params, seed, overflow=seed == 2)
        scales.append(optimizer.cur_scale / 2**16)
    assert scales == [1, 2, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("wrapper", "key"),
    [(optimizers.FP16_Optimizer, "fp32_groups_flat"), (contrib.FP16_Optimizer, "fp32_groups")],
)
def test_saves_apexs_keys_and_refuses_a_state_without_them(wrapper, key):
    params = ref.parameters()
    optimizer = wrapper(contrib.FusedAdam(params))
    train(optimizer, params, 0)
    saved = optimizer.state_dict()
    assert set(saved) == {
        "dynamic_loss_scale",
        "cur_scale",
        "cur_iter",
        "optimizer_state_dict",
        key,
    }
    assert saved["optimizer_state_dict"]["state"][0]["step"] == 1
    assert "step" not in saved["optimizer_state_dict"]["param_groups"][0]
    del saved[key]
    with pytest.raises(KeyError, match=key):
        optimizer.load_state_dict(saved | {"cur_iter": 9})
    assert optimizer.cur_iter == 1


@pytest.mark.parametrize("cls", [optimizers.FusedAdam, contrib.FusedAdam])
@pytest.mark.parametrize("nest", [lambda x: [x], iter, list])
def test_step_takes_scaled_gradients_norms_and_outputs(cls, nest):
    params, outputs = ref.parameters(), ref.values(5, dtype=torch.float16)
    grads = [(grad * 8).half() for grad in ref.values(0)]
    norm = torch.cat([grad.float().view(-1) for grad in grads]).norm()
    params[1].grad, grads[1] = grads[1].float(), None
    cls(params, **BERT).step(None, nest(grads), nest(outputs), 8.0, [norm])
    ref.assert_near(params, ref.follow(ref.adam_2019, [0], **BERT))
    assert all(map(torch.equal, outputs, (param.half() for param in params)))


def test_steps_are_counted_for_each_parameter():
    params = ref.parameters()
    optimizer = contrib.FusedAdam(params, lr=0.1)
    params[0].grad = ref.values(0)[0]
    optimizer.step()
    ref.give_gradients(params, 1)
    optimizer.step()
    ref.assert_near(params[:1], ref.follow(ref.adam_2019, [0, 1], lr=0.1)[:1])
    ref.assert_near(params[1:], ref.follow(ref.adam_2019, [1], lr=0.1)[1:])


def test_the_argument_order_of_2018_is_recognised():
    params = ref.parameters()
    ref.give_gradients(params, 0)
    optimizers.FusedAdam(params, 0.1, (0.5, 0.6), 0.2, weight_decay=0.3).step()
    options = {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.2, "weight_decay": 0.3}
    ref.assert_near(params, ref.follow(ref.adam_2019, [0], **options))


def wrap(inner, *args):
    return lambda params: optimizers.FP16_Optimizer(inner(params), *args)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (wrap(torch.optim.Adam), TypeError, "fp16_utils.FP16_Optimizer"),
        (wrap(contrib.FusedAdam, 0), ValueError, "static_loss_scale is 0"),
        (wrap(contrib.FusedAdam, 1, True, {"scale_window": 5}), SystemError, "scale_window"),
        (lambda p: contrib.FusedSGD(p, lr=1).step(), RuntimeError, "needs grads"),
        (lambda p: contrib.FusedAdam(p).step(grads=p[:2]), ValueError, "grads must match"),
        (lambda p: contrib.FusedAdam(p).step(grad_norms=[1, 2]), ValueError, "has 2 norms"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, error, message):
    params = ref.parameters()
    ref.give_gradients(params, 0)
    with pytest.raises(error, match=message):
        misuse(params)
    assert all(map(torch.equal, params, ref.values(-1)))
