"""Shallow and functional copies compute with their own weights, and no cycle holds a model."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_compat import amp
from tests.training import backward, batch, mlp, start, wrap

LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])


def doubled(module):
    """As learn2learn clones a module, with twice its weights."""
    twin = copy.copy(module)
    twin._parameters = {k: p if p is None else p * 2 for k, p in module._parameters.items()}
    twin._modules = {k: doubled(m) for k, m in module._modules.items()}
    return twin


@LEVELS
def test_a_shallow_copy_casts_and_uses_its_own_weights(level, device):
    expected = doubled(mlp(device))(batch(device))
    model = wrap(mlp(device), level)
    model(batch(device))
    twin, seen = doubled(model), []
    twin[0].register_forward_hook(lambda _m, _i, out: seen.append(out.dtype))
    for out in (twin(batch(device)), twin.forward(batch(device))):
        assert_close(out, expected, atol=1e-2, rtol=0)
    assert seen == [torch.float16] * 2


@LEVELS
def test_maml_with_higher_follows_fp32(level):
    higher = pytest.importorskip("higher")

    def meta_gradient(model):
        learner = higher.monkeypatch(model, copy_initial_weights=False)
        params = list(learner.parameters())
        grads = torch.autograd.grad(learner(batch()).square().mean(), params, create_graph=True)
        adapted = [param - 0.5 * grad for param, grad in zip(params, grads, strict=True)]
        loss = (learner(batch(), params=adapted) - 1).square().mean()
        return torch.autograd.grad(loss, model[0].weight)[0].float()

    assert_close(meta_gradient(wrap(mlp(), level)), meta_gradient(mlp()), atol=2e-3, rtol=0)


def test_a_shallow_copy_outlives_its_original_and_trains_with_masters():
    twin = copy.deepcopy(copy.copy(wrap(mlp(), "O2")))
    gc.collect()
    optimizer = torch.optim.SGD(twin.parameters(), lr=1.0)
    backward(twin(batch()).sum() / 1024, optimizer)
    assert {param.dtype for param in amp.master_params(optimizer)} == {torch.float32}


@LEVELS
@pytest.mark.parametrize("trained", [False, True])
def test_deleting_a_model_frees_it_without_the_collector(level, trained):
    model, optimizer = start(mlp(norm=True), level)
    for _ in range(2 * trained):
        backward(model(batch()).sum(), optimizer)
    held = [weakref.ref(model), weakref.ref(model[1].running_mean)]
    gc.disable()
    try:
        del model
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


def test_another_instance_of_the_class_is_left_alone():
    wrap(mlp(), "O2")(batch())
    other = nn.Linear(4, 2)
    assert torch.equal(other(batch()), nn.functional.linear(batch(), other.weight, other.bias))
    with pytest.raises(RuntimeError, match="dtype") as caught:
        other(batch().half())
    assert "apex_compat" not in str(caught.value)


@LEVELS
def test_a_decorated_forward_and_a_graph_module(level):
    class Decorated(nn.Linear):
        @amp.float_function
        def forward(self, x):
            return x.dtype, super().forward(x.to(self.weight.dtype)).sum()

    assert doubled(wrap(Decorated(4, 2), level))(batch())[0] == torch.float32
    graph = wrap(torch.fx.symbolic_trace(mlp()), level)
    graph.recompile()
    assert 0 < (graph(batch()) - mlp()(batch())).abs().max() < 5e-3


@LEVELS
def test_a_module_with_its_own_deepcopy_keeps_its_casts(level):
    normed = [nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)) for _ in range(2)]
    amp.keep_fp32(normed[0])
    for model in (wrap(nn.Sequential(nn.Linear(4, 4), normed[0]), level), wrap(normed[1], level)):
        assert_close(copy.deepcopy(model)(batch()), model(batch()), atol=0, rtol=0)


def test_a_shallow_copy_can_become_an_island_alone_and_be_copied_when_its_original_is_gone():
    model = wrap(nn.Linear(4, 4), "O1")
    expected, island, twin = model(batch()), copy.copy(model), copy.copy(model)
    amp.keep_fp32(island)
    assert torch.equal(island(batch()), nn.functional.linear(batch(), model.weight, model.bias))
    assert torch.equal(model(batch()), expected)
    del model
    assert torch.equal(copy.deepcopy(twin)(batch()), expected)
