import copy
import dataclasses
import gc
import inspect
import io
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex_compat import amp
from tests import torchscript
from tests.training import Runs, backward, batch, dynamic, mlp, one_weight, start, wrap

LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])

ONE_GRAPH = torch.__version__ >= "2.13"  # older compilers may break the graph at a wrapper


def dtypes_from(module):
    seen = []
    module.register_forward_hook(lambda _m, _i, out: seen.append(out.dtype))
    return seen


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@LEVELS
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_the_same_class_and_keys_and_its_own_weights(level, duplicate):
    plain, model = mlp(norm=True), wrap(mlp(norm=True), level)
    expected = model(batch())
    twin = duplicate(model)
    nn.init.zeros_(model[3].weight)
    seen = dtypes_from(twin[0])
    assert torch.equal(twin(batch()), expected)
    assert (type(twin), seen) == (nn.Sequential, [torch.float16])
    assert {k: v.dtype for k, v in twin.state_dict().items()} == {
        k: v.dtype for k, v in plain.state_dict().items()
    }


def test_a_model_pickled_in_format_1_still_loads():
    model = torch.load(Path(__file__).with_name("o2_model_format_1.pt"), weights_only=False)
    assert model[0].weight.dtype == torch.float16
    assert_close(model(batch()), mlp(norm=True)(batch()), atol=5e-3, rtol=0)


def test_forward_keeps_its_signature_and_an_earlier_instance_forward():
    model = wrap(nn.Bilinear(1, 1, 1), "O1")
    assert list(inspect.signature(model.forward).parameters) == ["input1", "input2"]
    assert model.forward.__code__.co_varnames[1] == "input1"
    model = nn.Identity()
    model.forward = original = lambda x: x.dtype
    assert wrap(model, "O2")(batch()) == torch.float16
    assert amp.restore(model).forward is original


@LEVELS
def test_scripting_leaves_the_model_wrapped(level):
    model = wrap(mlp(), level)
    expected = model(batch())
    scripted = torchscript.script(model)
    assert_close(scripted(batch().to(model[0].weight.dtype)).float(), expected, atol=5e-3, rtol=0)
    assert torch.equal(model(batch()), expected)
    assert model[0](batch()).dtype == (torch.float32 if level == "O1" else torch.float16)


@LEVELS
def test_a_traced_model_casts_and_can_itself_be_initialized(level):
    model = wrap(mlp(), level)
    assert torch.equal(torchscript.trace(model, batch() * 2)(batch()), model(batch()))
    scripted = wrap(torchscript.script(mlp()), level)
    assert_close(scripted(batch()), mlp()(batch()), atol=5e-3, rtol=0)


class Checkpointed(nn.Module):
    def __init__(self, graph_break):
        super().__init__()
        self.body, self.graph_break = mlp(), graph_break
        self.island = nn.Linear(2, 2)

    def forward(self, x):
        x = checkpoint(self.body, x, use_reentrant=False)
        if self.graph_break:
            torch._dynamo.graph_break()
        return self.island(x), x.dtype


@LEVELS
@pytest.mark.parametrize("graph_break", [False, True])
@pytest.mark.slow
def test_compiled_and_eager_agree(level, graph_break):
    torch.compiler.reset()
    model = Checkpointed(graph_break)
    amp.keep_fp32(model.island)
    wrap(model, level)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=ONE_GRAPH and not graph_break)
    results = []
    for net in (compiled, model, compiled):
        out, dtype = net(batch())
        assert dtype == torch.float16
        results.append((out, torch.autograd.grad(out.sum(), list(model.parameters()))))
    assert_close(results[0], results[1], atol=4e-3, rtol=4e-3)
    assert_close(results[2], results[0], atol=0, rtol=0)
    assert not torch.is_autocast_enabled("cpu")


@dataclasses.dataclass
class Output:
    value: torch.Tensor


@LEVELS
def test_containers_compile_into_one_graph(level):
    class Net(nn.Linear):
        def forward(self, batch):
            out = super().forward(batch["x"][0])
            return {"list": [out], "dataclass": Output(out)}

    torch.compiler.reset()
    model = wrap(Net(4, 4), level)
    result = torch.compile(model, backend="eager", fullgraph=ONE_GRAPH)({"x": [batch()]})
    expected = model({"x": [batch()]})["list"][0]
    assert_close([result["list"][0], result["dataclass"].value], [expected] * 2, atol=0, rtol=0)


def test_a_compiled_model_can_be_initialized():
    torch.compiler.reset()
    # torch 2.4 compiles a Sequential's layers without calling its forward.
    make = mlp if torch.__version__ >= "2.5" else lambda: Runs(torch.tanh)
    compiled = wrap(torch.compile(make(), backend="eager"), "O2")
    assert_close(compiled(batch()), make()(batch()), atol=5e-3, rtol=0)


def test_weights_edited_in_or_between_calls_are_seen_and_keep_their_gradient():
    class Teacher(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Runs(lambda h: h)

        def forward(self, x):
            with torch.no_grad():
                self.layer(x)
                self.layer.weight.mul_(2)
            return self.layer(x)

    model = wrap(Teacher(), "O1")
    assert [model(torch.ones(1, 4)).mean().item() for _ in range(2)] == [2.0, 4.0]
    assert model(batch()).requires_grad


def test_a_layer_in_a_loop_does_not_keep_a_half_copy_for_each_use():
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            for _ in range(40):
                x = self.layer(x)
            return x

    model, saved = wrap(Loop(), "O1"), []
    for _ in range(3):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            model(batch())
        assert len({t.data_ptr() for t in saved if t.shape == (4, 4)}) <= 4
    for param in model.parameters():
        param.data.zero_()
    assert not model(batch()).any()


def test_a_layer_made_fp32_after_initialize_still_runs():
    model = wrap(mlp(), "O2")
    model(batch()), model(batch())
    model[2].float()
    assert_close(model(batch()), mlp()(batch()), atol=5e-3, rtol=0)


def test_hidden_modules_are_found_without_consuming_or_looping():
    model = Runs(lambda h: model.table["a"][0][1](h.float()))
    model.table = {"a": [(0, nn.Linear(4, 4))], "stream": iter([1]), "big": list(range(10**5))}
    model.table["self"] = model.table
    wrap(model, "O1")(batch())
    assert amp.report().dtypes["Runs.table['a'][0][1]"] == ("Linear", ("float16",))
    assert list(model.table["stream"]) == [1]


@pytest.mark.parametrize("level", ["O1", "O2", "O5"])
@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_cells_take_an_fp32_state_by_keyword(level, kind, device):
    torch.manual_seed(0)
    zeros = torch.zeros(6, 3, device=device)
    model = Runs(lambda h: model.cell(h, hx=(zeros, zeros) if kind is nn.LSTMCell else zeros))
    model.cell = kind(4, 3)
    expected = model.to(device)(batch(device))
    assert_close(wrap(model, level)(batch(device)), expected, atol=2e-2, rtol=0)
    assert amp.report().repairs == ()


@LEVELS
def test_statistics_are_finite_after_an_overflow_even_with_recomputation(level, device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(Runs(lambda h: h * h), nn.BatchNorm1d(4))

        def forward(self, x):
            return checkpoint(self.body, x.requires_grad_(), use_reentrant=True)

    model, optimizer = dynamic(Net().to(device), level)
    backward(model(batch(device)).square().mean(), optimizer)
    before = model.body[1].running_var.clone()
    backward(model(batch(device) * 1e4).square().mean(), optimizer)
    assert torch.equal(model.state_dict()["body.1.running_var"], before)
    model(batch(device) * 1e4)
    assert model.eval()(batch(device)).isfinite().all()


def test_lazy_modules_take_the_levels_dtype():
    model, optimizer = start(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
    backward(model(batch()).sum(), optimizer)
    assert [m.weight.dtype for m in model] == [torch.float16, torch.float32]
    assert list(amp.master_params(optimizer))[-1].grad.tolist() == [6.0] * 3


def test_a_loop_sees_edits_of_its_input_and_of_the_weights():
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = one_weight(1.0)

        def forward(self, edit_input):
            x, seen = torch.ones(1, 1, requires_grad=True), []
            for _ in range(7):
                seen.append(self.layer(x).item())
                with torch.no_grad():
                    (x if edit_input else self.layer.weight).add_(1)
            return seen

    model = wrap(Loop(), "O1")
    assert model(True) == model(False) == [1, 2, 3, 4, 5, 6, 7]


def replicate(module):
    """As DataParallel does it, which needs GPUs."""
    replica = module._replicate_for_data_parallel()
    for name, param in module.named_parameters(recurse=False):
        setattr(replica, name, param.clone())
    return replica


def test_a_replica_casts_like_its_original_and_is_freed_at_once():
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.GRUCell(4, 3)), "O2")
    replica = replicate(model[0])
    assert torch.equal(replica(batch(), torch.zeros(6, 3)).float(), model(batch()))
    gc.disable()
    try:
        reference = weakref.ref(replica)
        del replica
        assert reference() is None
    finally:
        gc.enable()


def test_a_layer_appended_after_initialize_is_adopted():
    model = Runs(lambda h: model.extra[-1](h).dtype)
    model.extra = nn.ModuleList([nn.Identity()])
    wrap(model, "O2")(batch())
    model.extra.append(nn.Linear(4, 4))
    assert model(batch()) == torch.float16


@LEVELS
def test_a_scripted_layer_can_be_initialized(level):
    assert wrap(torchscript.script(one_weight(2.0)), level)(torch.ones(1, 1)).item() == 2.0
