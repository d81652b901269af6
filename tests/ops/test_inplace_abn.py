"""On one rank. tests/parallel/test_inplace_abn_sync.py has several."""

import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex_compat.ops.inplace_abn import ABN, InPlaceABN, InPlaceABNSync, _backend, functions
from benchmarks.extensions import saved_bytes

from . import definitions
from .reference import DTYPES, LAYOUTS, assert_agree, leaves, results

pytestmark = pytest.mark.filterwarnings("ignore:apex_compat. InPlaceABNSync has no process group")

ACTIVATIONS = pytest.mark.parametrize(
    ("activation", "param"), [("leaky_relu", 0.1), ("elu", 1.5), ("identity", 0.01)]
)


def trained(kind=InPlaceABN, **options):
    layer = kind(3, **options)
    for name, values in {
        "weight": [-0.75, 0.5, 1],
        "bias": [0.5, -0.25, 0],
        "running_mean": [1, 0.5, 0.75],
        "running_var": [4, 3, 5],
    }.items():
        if getattr(layer, name) is not None:
            getattr(layer, name).data.copy_(torch.tensor(values))
    return layer


@ACTIVATIONS
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_gradients_and_statistics_follow_the_definition(
    device, dtype, training, activation, param
):
    shapes = [(4, 3, 5, 2), (6, 3, 2, 3), (9, 3), (8, 3, 1, 1), (2, 3, 2, 3, 2)]
    for index, (shape, layout) in enumerate(zip(shapes, [*LAYOUTS, LAYOUTS[1]], strict=True)):
        layer = trained(activation=activation, activation_param=param).train(training)
        layer.to(device, dtype if index % 2 else torch.promote_types(dtype, torch.float))
        running = [
            buffer.cpu().double().clone() for buffer in (layer.running_mean, layer.running_var)
        ]
        x = (1 + 2 * torch.randn(shape)).to(device, dtype).requires_grad_()
        tensors = [x, layer.weight, layer.bias]
        got = results(lambda x, *_, layer=layer, layout=layout: layer(layout(x.clone())), tensors)
        fixed = None if training else running
        wanted = results(
            lambda *t, fixed=fixed: definitions.inplace_abn(*t, activation, param, fixed),
            leaves(tensors, "cpu", torch.double),
        )
        assert_agree(got, wanted, dtype)
        rows = x.detach().cpu().double().movedim(1, -1).reshape(-1, 3)
        if training:
            running = [0.9 * running[0] + 0.1 * rows.mean(0), 0.9 * running[1] + 0.1 * rows.var(0)]
        assert_agree([layer.running_mean, layer.running_var], running, dtype)
        assert layer.num_batches_tracked == training


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu", "identity"])
@pytest.mark.parametrize(
    "dtypes", [(torch.float,) * 2, (torch.half, torch.float), (torch.float, torch.half)], ids=str
)
def test_the_plain_layer_keeps_the_sign_of_its_weight_and_its_input(device, activation, dtypes):
    layer = trained(ABN, activation=activation, activation_param=0.5).to(device, dtypes[1])
    reference = trained(nn.BatchNorm2d).double()
    x = torch.randn(4, 3, 2, 2).to(device, dtypes[0])
    before = x.clone()
    act = definitions.ACTIVATIONS.get(activation, lambda z, _: z.relu())
    wanted = [act(reference(x.cpu().double()), 0.5), reference.running_var]
    assert_agree([layer(x), layer.running_var], wanted, min(dtypes, key=lambda d: d.itemsize))
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_its_options_are_those_of_batch_norm(options):
    layer, reference = InPlaceABN(3, activation="identity", **options), nn.BatchNorm1d(3, **options)
    for training in (True, True, False):
        x = [torch.randn(5, 3, requires_grad=True)]
        got = results(lambda x, training=training: layer.train(training)(x.clone()), x)
        assert_close(got, results(reference.train(training), x), rtol=1e-4, atol=1e-5)
    assert_close(layer.state_dict(), reference.state_dict())


@pytest.mark.parametrize("kind", [InPlaceABN, InPlaceABNSync])
def test_a_block_saves_one_activation_where_batch_norm_saves_two(device, kind):
    x = torch.randn(4, 4, 16, 16, device=device)

    def saved(kind):
        blocks = [nn.Sequential(nn.Conv2d(4, 4, 1), kind(4)) for _ in range(3)]
        return saved_bytes(nn.Sequential(*blocks).to(device), x) / x.nbytes / 3

    assert (saved(kind), saved(ABN)) == pytest.approx((1, 2), abs=0.02)
    assert kind(4).to(device)(x) is x


def test_an_edit_of_the_output_is_an_error_that_gives_the_fix():
    y = trained()(torch.randn(4, 3, requires_grad=True) * 2)
    y += 1
    with pytest.raises(RuntimeError, match=re.escape("y = y + residual")):
        y.sum().backward()


def test_the_callers_gradient_is_kept_and_backward_can_repeat():
    for training in (True, False):
        x, grad = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
        y, before = trained(activation="identity").train(training)(x * 2), grad.clone()
        first, second = (torch.autograd.grad(y, x, grad, retain_graph=True) for _ in range(2))
        assert_close((first, grad), (second, before), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    model, x = nn.Sequential(nn.Linear(3, 3), trained()), torch.randn(5, 3, requires_grad=True)
    checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    assert_close(x.grad, torch.autograd.grad(model(x).sin().sum(), x)[0])


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_a_zero_weight_and_a_saturated_elu_give_finite_gradients(device, dtype):
    layer = trained(activation="elu", activation_param=0.3).to(device)
    layer.weight.data[:2] = torch.tensor([0, 30])
    x = torch.randn(16, 3).to(device, dtype).requires_grad_()
    got = results(lambda x, *_: layer(x.clone()), [x, layer.weight, layer.bias])
    assert all(tensor.isfinite().all() for tensor in got)


def test_an_empty_batch_leaves_the_statistics(device):
    layer, x = trained().to(device), torch.zeros(0, 3, 2, 2, device=device, requires_grad=True)
    layer(x.clone()).sum().backward()
    assert layer.running_var.tolist() == [4, 3, 5] and layer.weight.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (("elu", 0.5), {}),
        ((True, "elu", 0.5), {}),
        (("elu",), {"slope": 0.5}),
        ((), {"activation": "elu", "activation_param": 0.5}),
    ],
    ids=["1.0", "master", "0.1", "by name"],
)
@pytest.mark.parametrize("kind", [ABN, InPlaceABN, InPlaceABNSync])
def test_each_releases_arguments(kind, options, named):
    layer = kind(3, 1e-3, 0.2, True, *options, **named)
    assert (layer.activation, layer.activation_param, layer.slope) == ("elu", 0.5, 0.5)
    assert layer.track_running_stats is True and isinstance(layer, ABN)
    for wrong in ({"activation": "elu"}, {"inplace": True}):
        with pytest.raises(TypeError, match="each once"):
            kind(3, 1e-3, 0.2, True, "elu", **wrong)


def test_the_activation_is_read_at_each_call():
    layer, x = trained(InPlaceABNSync), torch.randn(8, 3)
    leaky = layer(x.clone())
    layer.activation = "identity"
    assert_close(F.leaky_relu(layer(x.clone()), 0.01), leaky)


@pytest.mark.parametrize("counted", [False, True])
def test_checkpoints_of_both_releases_load(counted):
    source = nn.Sequential(trained())
    source(torch.randn(4, 3))
    state = {k: v for k, v in source.state_dict().items() if counted or "batches" not in k}
    target = nn.Sequential(InPlaceABNSync(3))
    target.load_state_dict(state)
    assert len(state) == 4 + counted and target[0].num_batches_tracked == counted
    x = torch.randn(4, 3)
    for model in (target, copy.deepcopy(target), pickle.loads(pickle.dumps(target))):
        assert torch.equal(model.eval()(x.clone()), source.eval()(x.clone()))


def test_sync_warns_that_it_is_alone():
    with pytest.warns(UserWarning, match="no process group"):
        InPlaceABNSync(3)(torch.randn(4, 3))


@pytest.mark.parametrize(
    ("options", "x", "says"),
    [
        ({"activation": "relu"}, torch.randn(4, 3), "For 'relu', use ABN"),
        ({"activation_param": 0}, torch.randn(4, 3), "activation_param is 0"),
        ({}, torch.randn(1, 3, 1, 1), "more than one sample"),
        ({}, torch.randn(4, 2), "weight has shape [3], but must have shape [2]"),
        ({}, torch.randn(3), "at least 2 dimensions"),
        ({}, torch.randn(4, 3, requires_grad=True), "Pass x.clone()"),
        ({}, torch.randn(1, 3).expand(4, 3), "expanded"),
    ],
)
def test_a_wrong_call_changes_nothing(options, x, says):
    layer, before = trained(**options), x.clone()
    with pytest.raises(ValueError, match=re.escape(says)):
        layer(x)
    assert_close((x, layer.state_dict()), (before, trained().state_dict()), rtol=0, atol=0)


def test_a_view_is_overwritten_only_if_autograd_allows_it():
    layer, leaf = trained(), torch.randn(8, 3, requires_grad=True)
    for view in (leaf[:4], leaf.clone().chunk(2)[0]):
        before = view.detach().clone()
        with pytest.raises(RuntimeError, match="view"):
            layer(view)
        assert torch.equal(view, before)
    got = results(lambda x: layer(x.clone()[2:]), [leaf])
    assert_close(got, results(lambda x: layer(x[2:].clone()), [leaf]))


def test_the_function_needs_statistics_to_evaluate():
    with pytest.raises(ValueError, match="unless training"):
        functions.inplace_abn(torch.randn(4, 3), None, None, None, None, False)


@ACTIVATIONS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_backend_gives_the_same_in_steps(device, dtype, activation, param):
    layer = trained().to(device)
    x, weight, bias = torch.randn(5, 3, 4).to(device, dtype), layer.weight, layer.bias
    exact = leaves([x, weight, bias], "cpu", torch.double)
    grad = torch.randn_like(x)
    wanted = results(lambda *t: definitions.inplace_abn(*t, activation, param), exact, grad)

    parts = zip(*map(_backend.statistics, x.split([1, 0, 4])), strict=True)
    mean, var, count = _backend.reduce_statistics(*map(torch.stack, parts))
    assert (count.tolist(), count.dtype) == ([20], torch.int64)
    options, y, before = (1e-5, _backend.Activation(activation), param), x.clone(), grad.clone()
    _backend.forward(y, mean, var, weight, bias, *options)
    xhat, dy, sum_dy, sum_xhat_dy = _backend.backward_reduce(y, grad, weight, bias, *options)
    fixed = _backend.backward_test(dy, var, weight, 1e-5)
    _backend.backward_train(xhat, dy, var, count, sum_dy, sum_xhat_dy, weight, 1e-5)
    assert_agree([y, dy, sum_xhat_dy * weight.sign(), sum_dy], wanted, dtype)
    assert torch.equal(grad, before)

    statistics = mean.cpu().double(), var.cpu().double()
    wanted = results(
        lambda *t: definitions.inplace_abn(*t, activation, param, statistics), exact, grad
    )
    assert_agree([fixed], wanted[1:2], dtype)
