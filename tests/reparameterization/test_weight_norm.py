import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_compat.reparameterization import (
    Reparameterization,
    apply_reparameterization,
    apply_weight_norm,
    remove_reparameterization,
    remove_weight_norm,
)


def names(module):
    return {name for name, _ in module.named_parameters()}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("hook_child", [False, True])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_training_follows_torch_weight_norm(device, dim, hook_child):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv1d(2, 3, 2)).to(device, torch.float64)
    theirs = copy.deepcopy(ours)
    assert apply_weight_norm(ours, "0.weight", dim, hook_child) is ours
    nn.utils.weight_norm(theirs[0], dim=dim)
    x = torch.randn(4, 2, 5, device=device, dtype=torch.float64)
    for model in (ours, theirs):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            model(x).square().sum().backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert remove_weight_norm(ours, "0.weight") is ours
    assert names(ours) == {"0.weight", "0.bias"}
    assert_close(ours(x), theirs(x))


def test_an_empty_name_means_every_matrix_but_embeddings():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 2), nn.Sequential(nn.LSTM(2, 3)))
    model[1].requires_grad_(False)
    tokens = torch.tensor([1, 4])
    before, expected = names(model), model(tokens)
    apply_weight_norm(model)
    matrices = {"1.weight", "2.0.weight_ih_l0", "2.0.weight_hh_l0"}
    assert names(model) == before - matrices | {f"{m}_{part}" for m in matrices for part in "gv"}
    assert_close((model(tokens), copy.deepcopy(model)(tokens)), (expected, expected))
    model(tokens)[0].sum().backward()
    assert model[2][0].weight_hh_l0_g.grad.any()
    remove_weight_norm(model)
    assert names(model) == before
    assert not model[1].weight.requires_grad
    assert_close(model(tokens), expected)


def test_the_weight_is_fresh_after_loading_and_in_a_copy():
    layer = apply_weight_norm(nn.Linear(2, 1, bias=False)).half()
    x = torch.ones(1, 2).half()
    layer(x)
    layer.load_state_dict({"weight_g": torch.tensor([[5]]), "weight_v": torch.tensor([[3e2, 4e2]])})
    twin = copy.deepcopy(layer)
    twin.weight_g.data *= 2
    assert (layer(x).item(), twin(x).item()) == (7, 14)


def test_a_subclass_defines_its_own_reparameterization():
    class Doubled(Reparameterization):
        def reparameterize(self, name, weight, dim):
            return ["half_of_it"], [nn.Parameter(weight / 2)]

        def compute_weight(self, module=None, name=None):
            return 2 * self.get_params(module)[0]

    layer = apply_reparameterization(nn.Linear(1, 1, bias=False), Doubled)
    layer(torch.ones(1)).backward()
    assert layer.half_of_it.grad.item() == 2
    assert names(remove_weight_norm(layer)) == {"half_of_it"}
    assert names(remove_reparameterization(layer, remove_all=True)) == {"weight"}


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (apply_weight_norm, ["0.wieght"], "wieght"),
        (apply_weight_norm, ["head.weight"], "head"),
        (apply_weight_norm, ["", 2], "dim=2"),
        (remove_weight_norm, ["0.weight"], "no WeightNorm"),
    ],
)
def test_a_failed_call_leaves_the_model_as_it_was(function, arguments, message):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(2, 2))
    before = dict(model.named_parameters())
    with pytest.raises(ValueError, match=message):
        function(model, *arguments)
    assert [id(param) for param in model.parameters()] == [id(p) for p in before.values()]
    assert_close(dict(model.named_parameters()), before)
