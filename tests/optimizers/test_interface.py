"""What the fused optimizers do besides their arithmetic."""

import copy
import pickle

import pytest
import torch

from apex_compat.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedMixedPrecisionLamb,
    FusedNovoGrad,
    FusedSGD,
)

from . import reference as ref
from .test_rules import MAIN, VARIANTS, cases, through_a_file

ADAM_KEYS = {"params", "lr", "bias_correction", "betas", "eps", "weight_decay", "step"}
MOMENTS = {"exp_avg", "exp_avg_sq"}


def run(optimizer, seeds, params=None):
    params = params or [param for group in optimizer.param_groups for param in group["params"]]
    for seed in seeds:
        ref.give_gradients(params, seed)
        optimizer.step()
    return params


@pytest.mark.parametrize(
    ("cls", "group_keys", "state_keys", "dtype"),
    [
        (FusedAdam, ADAM_KEYS, MOMENTS, torch.float32),
        (FusedLAMB, ADAM_KEYS | {"grad_averaging", "max_grad_norm"}, MOMENTS, torch.float16),
        (FusedAdagrad, {"params", "lr", "eps", "weight_decay"}, {"sum"}, torch.float16),
        (
            FusedSGD,
            {"params", "lr", "momentum", "dampening", "weight_decay", "nesterov"},
            {"momentum_buffer"},
            torch.float16,
        ),
        (
            FusedNovoGrad,
            ADAM_KEYS | {"grad_averaging", "norm_type", "init_zero", "exp_avg_sq"},
            {"exp_avg"},
            torch.float16,
        ),
    ],
)
def test_state_has_apexs_layout_before_and_after_a_load(cls, group_keys, state_keys, dtype):
    first, second = (cls(ref.parameters(dtype=torch.float16), lr=0.1) for _ in range(2))
    run(first, [0, 1])
    second.load_state_dict(first.state_dict())
    saved = second.state_dict()
    assert set(saved["param_groups"][0]) == group_keys
    assert {key: value.dtype for key, value in saved["state"][0].items()} == dict.fromkeys(
        state_keys, dtype
    )
    torch.testing.assert_close(saved["state"], first.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("theirs", "ours", "rule", "options"),
    [
        (torch.optim.AdamW, FusedAdam, ref.adam, {"weight_decay": 0.1}),
        (torch.optim.SGD, FusedSGD, ref.sgd, {"momentum": 0.9}),
        (torch.optim.Adagrad, FusedAdagrad, ref.adagrad, {}),
    ],
)
def test_continues_from_torchs_state_under_old_style_keys(theirs, ours, rule, options):
    before = theirs(ref.parameters(), lr=0.1, **options)
    params = run(before, [0, 1])
    saved = through_a_file(before.state_dict())
    saved["state"] = {139_000_000 - key: state for key, state in saved["state"].items()}
    saved["param_groups"][0]["params"] = list(saved["state"])
    after = ours(params, lr=5.0)
    after.load_state_dict(saved)
    ref.assert_near(run(after, [2, 3]), ref.follow(rule, range(4), lr=0.1, **options))


def test_another_models_state_is_refused_before_anything_changes():
    source, target = FusedAdam(ref.parameters(), lr=0.5), FusedAdam(ref.parameters()[::-1])
    run(source, [0])
    with pytest.raises(ValueError, match="another model's state"):
        target.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match=r"sizes \[3\].*sizes \[1\]"):
        FusedAdam(ref.parameters()[:1]).load_state_dict(source.state_dict())
    assert not target.state
    assert target.param_groups[0]["lr"] == 1e-3


@cases(MAIN + VARIANTS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_alike(cls, rule, options, clone):
    optimizer = cls(ref.parameters(), **options)
    run(optimizer, [0])
    ref.assert_near(run(clone(optimizer), [1]), ref.follow(rule, [0, 1], **options))


@cases(MAIN)
def test_fp64_strided_and_channels_last_parameters_follow_the_rule(cls, rule, options, device):
    a, b, c = ref.values(-1, device)
    strided = torch.zeros(7, 10, device=device)[:, ::2].copy_(a)
    params = [strided, b.double(), c.to(memory_format=torch.channels_last)]
    ref.assert_near(run(cls(params, **options), [0, 1]), ref.follow(rule, [0, 1], **options))


@cases(MAIN)
def test_a_closure_runs_with_autograd_and_gives_its_result(cls, rule, options):
    params = ref.parameters()

    def closure():
        sum((p * g).sum() for p, g in zip(params, ref.values(0), strict=True)).backward()
        return "loss"

    with torch.no_grad():
        assert cls(params, **options).step(closure) == "loss"
    ref.assert_near(params, ref.follow(rule, [0], **options))


@cases(MAIN)
def test_a_sparse_gradient_is_refused_before_anything_changes(cls, rule, options):
    params = ref.parameters()
    optimizer = cls([{"params": params[:1]}, {"params": params[1:]}], **options)
    ref.give_gradients(params, 0)
    params[2].grad = params[2].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        optimizer.step()
    assert all(map(torch.equal, params, ref.values(-1)))
    assert not optimizer.state


@cases(MAIN)
def test_a_step_without_gradients_changes_nothing(cls, rule, options):
    params = ref.parameters()
    optimizer = cls([{"params": params}, {"params": []}], **options)
    optimizer.step()
    assert all(map(torch.equal, params, ref.values(-1)))
    assert not optimizer.state


@pytest.mark.parametrize(("cls", "rule", "options"), [MAIN[3], MAIN[7]])
def test_first_use_is_decided_for_each_parameter(cls, rule, options):
    params, expected = ref.parameters(), ref.values(-1, dtype=torch.float64)
    optimizer, states = cls(params, **options), [{}, {}, {}]
    for t, rows in enumerate([[1], [0, 1], [2, 0], [0, 1, 2]], 1):
        optimizer.zero_grad(set_to_none=True)
        for row in rows:
            params[row].grad = ref.values(t)[row]
            rule([expected[row]], [params[row].grad.double()], [states[row]], t, **options)
        optimizer.step()
    ref.assert_near(params, expected)


def test_novograd_regroups_its_norms_for_parameters_of_another_dtype():
    mixed = ref.parameters()
    mixed[1].data = mixed[1].data.half()
    before, after = FusedNovoGrad(mixed), FusedNovoGrad(ref.parameters())
    run(before, [0])
    assert list(map(len, before.param_groups[0]["exp_avg_sq"])) == [1, 2]
    after.load_state_dict(before.state_dict())
    ref.assert_near(after.param_groups[0]["exp_avg_sq"][1], [g.norm() for g in ref.values(0)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cls", [FusedAdam, FusedMixedPrecisionLamb])
def test_fp32_copies_take_loaded_weights_and_survive_a_resume(cls, dtype, device):
    adam = cls is FusedAdam
    options = (
        {"capturable": True, "master_weights": True} if adam else {"reduced_precision_dtype": dtype}
    )

    def masters(optimizer):
        groups = optimizer.param_groups_master if adam else optimizer.param_groups_full_precision
        return groups[0]["params"]

    params = [torch.ones_like(param) for param in ref.parameters(device, dtype)]
    optimizer = cls(params, lr=1e-4, **options)
    assert all((master == 1).all() for master in masters(optimizer))
    for param, loaded in zip(params, ref.values(-1), strict=True):
        param.data.copy_(loaded)
    run(optimizer, [0, 1])
    resumed = cls([param.clone() for param in params], **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    run(optimizer, [2])
    assert all(map(torch.equal, run(resumed, [2]), (m.to(dtype) for m in masters(optimizer))))
    assert all(map(torch.equal, masters(resumed), masters(optimizer)))
    ref.assert_near(masters(resumed), ref.follow(ref.adam if adam else ref.lamb, range(3), lr=1e-4))


@pytest.mark.parametrize(
    "cls", [lambda *a, **k: FusedAdam(*a, capturable=True, **k), FusedMixedPrecisionLamb]
)
def test_each_group_has_its_own_rate_and_count_on_the_device(cls, device):
    params = ref.parameters(device)
    optimizer = cls([{"params": params[:1], "lr": 0.5}], lr=0.25)
    run(optimizer, [0], params)
    optimizer.add_param_group({"params": params[1:]})
    run(optimizer, [1], params)
    for group, lr, step in zip(optimizer.param_groups, [0.5, 0.25], [2, 1], strict=True):
        torch.testing.assert_close(group["lr"], torch.tensor(lr, device=device))
        torch.testing.assert_close(group["step"], torch.tensor([step], device=device).int())


def test_mixed_precision_lamb_skips_a_bad_gradient_by_itself(device):
    params = ref.parameters(device)
    optimizer = FusedMixedPrecisionLamb(params, step=5, max_grad_norm=0)
    ref.give_gradients(params, 0, torch.inf)
    optimizer.step()
    assert all(map(torch.equal, params, ref.values(-1, device)))
    assert optimizer.param_groups[0]["step"].item() == 5


def test_sgd_divides_by_the_most_recent_scale_once():
    params = ref.parameters()
    optimizer = FusedSGD(params, lr=0.1)
    ref.give_gradients(params, 0, scale=64)
    optimizer.most_recent_scale = 64.0
    optimizer.step()
    ref.assert_near(run(optimizer, [1]), ref.follow(ref.sgd, [0, 1], lr=0.1))


def test_zero_grad_follows_set_grad_none():
    for optimizer, dropped in [
        (FusedAdam(ref.parameters()), True),
        (FusedSGD(ref.parameters(), 1), False),
    ]:
        param = run(optimizer, [0])[0]
        optimizer.zero_grad()
        assert param.grad is None if dropped else not param.grad.any()


def test_a_step_can_be_compiled_around():
    params = ref.parameters()
    optimizer = FusedAdam(params, lr=0.1)
    step = torch.compile(optimizer.step, backend="eager")
    for seed in range(2):
        ref.give_gradients(params, seed)
        step()
    ref.assert_near(params, ref.follow(ref.adam, [0, 1], lr=0.1))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p: FusedAdam(p, amsgrad=True), RuntimeError, "AMSGrad"),
        (lambda p: FusedAdam(p, master_weights=True), RuntimeError, "capturable=True"),
        (lambda p: FusedAdam(p, capturable=True, max_grad_norm=1), RuntimeError, "of 2019"),
        (lambda p: FusedSGD(p, lr=-1), ValueError, "lr: -1"),
        (lambda p: FusedSGD(p, lr=1, nesterov=True), ValueError, "Nesterov"),
        (lambda p: FusedSGD(p), ValueError, "required"),
        (lambda p: FusedNovoGrad(p, norm_type=1).step(), RuntimeError, "norm_type is 1"),
        (lambda p: FusedMixedPrecisionLamb(p, reduced_precision_dtype=8), ValueError, "is 8"),
    ],
)
def test_bad_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build(ref.parameters())


def test_a_subclass_can_launch_the_kernel_itself_as_fairseq_does():
    param = torch.ones(2)
    optimizer = FusedAdam([param])
    lists = [[torch.tensor([3.0, -3.0])], [param], [torch.zeros(2)], [torch.zeros(2)]]
    flag = optimizer._dummy_overflow_buf
    optimizer.multi_tensor_adam(2048, flag, lists, 0.5, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0)
    assert param.tolist() == pytest.approx([0.5, 1.5])
