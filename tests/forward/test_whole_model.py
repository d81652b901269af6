"""Methods other than ``forward``, and half tensors that leave the model by other ways."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from apex_compat import amp
from tests.cli.conftest import _warm_parent, warm_python  # noqa: F401
from tests.forward.test_protect import is_watched
from tests.training import backward, batch, flat_grads, mlp, relative_error, start, wrap

pytestmark = pytest.mark.filterwarnings("ignore:apex_compat")
LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])


class Searches:
    @torch.no_grad()
    def generate(self, x, *, steps=2):
        table = torch.eye(4, device=x.device)
        for _ in range(steps):
            self(x)
            x = self.kept @ table
        return x


class Net(Searches, nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        self.kept = self.layer(x)
        return self.kept

    def stream(self, x):
        for _ in range(2):
            x = yield self.generate(x)

    def encode(self, x):
        return self.layer(x).exp()

    def fit(self, seen):
        for _ in range(4):
            self(batch()).sum().backward()
            seen.append(is_watched())


@LEVELS
def test_a_method_is_repaired_on_the_model_and_on_its_parts(level, device):
    plain = Net().to(device)
    expected = plain.generate(batch(device), steps=3)
    model = wrap(nn.ModuleList([Net()]).to(device), level)
    for _ in range(3):
        assert_close(model[0].generate(batch(device), steps=3), expected, atol=5e-3, rtol=0)
    assert amp.report().repairs[0].module == "ModuleList.0.generate (method)"
    assert torch.equal(plain.generate(batch(device), steps=3), expected)


@LEVELS
def test_a_method_that_works_keeps_its_dtype_and_bits(level):
    model = wrap(Net(), level)
    expected = model.layer(batch()).exp()
    assert_close([model.encode(batch()) for _ in range(2)], [expected] * 2, atol=0, rtol=0)
    assert str(inspect.signature(model.generate)) == "(x, *, steps=2)"


def test_a_generator_is_in_scope_only_while_it_runs():
    stream = wrap(Net(), "O2").stream(batch())
    first = next(stream)
    assert not is_watched() and inspect.isgeneratorfunction(Net.stream)
    assert_close(stream.send(first), Net().generate(batch(), steps=4), atol=5e-3, rtol=0)


def test_a_method_that_holds_the_whole_run_is_not_watched_for_good():
    wrap(Net(), "O2").fit(seen := [])
    assert seen == [True, True, False, False]


LOSSES = {
    "a product": lambda kept, other: (kept @ other.T).square().mean(),
    "distillation": F.mse_loss,
    "a side model": lambda kept, other: F.linear(kept, other).square().mean(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_half_tensors_from_a_hook_work_in_the_script_at_every_step(loss, device):
    reference, kept = mlp(device), []
    model, optimizer = start(copy.deepcopy(reference), "O1", lr=0.0)
    other = batch(device).repeat(1, 2)
    for net in (reference, model):
        net[0].register_forward_hook(lambda _m, _i, out: kept.append(out))
    reference(batch(device))
    LOSSES[loss](kept.pop(), other).backward()
    for _ in range(6):
        optimizer.zero_grad()
        model(batch(device))
        backward(LOSSES[loss](kept.pop(), other), optimizer)
        optimizer.step()
        got, want = flat_grads(model.parameters()), flat_grads(reference.parameters())
        assert relative_error(got, want) < 5e-3


def test_a_healthy_script_is_watched_at_first_and_at_each_new_line():
    model, optimizer = start(mlp(), "O1")
    seen = []
    for _ in range(4):
        loss = model(batch()).sum()
        seen.append(is_watched())
        backward(loss, optimizer)
        optimizer.step()
    assert (seen, is_watched()) == ([True, True, False, False], False)
    model(batch())
    assert is_watched()
    amp.restore(model, optimizer)
    assert not is_watched()


def test_the_scripts_own_modes_may_end_while_it_is_watched():
    model = wrap(mlp(), "O1")
    with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
        model(batch())
    assert len(torch.overrides._get_current_function_mode_stack()) == 1
    assert_close(batch().half() @ torch.eye(4), batch(), atol=1e-3, rtol=0)


def test_the_default_device_may_change_while_the_script_is_watched():
    model = wrap(mlp(), "O1")
    torch.set_default_device("cpu")
    model(batch())
    torch.set_default_device(None)
    assert_close(batch().half() @ torch.eye(4), batch(), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_an_error_that_nothing_repairs_ends_with_advice(warm_python, tmp_path):  # noqa: F811
    (script := tmp_path / "train.py").write_text(
        "import torch\nfrom apex_compat import amp\n"
        "model = amp.initialize(torch.nn.Sequential(torch.nn.Linear(2, 2)), opt_level='O2')\n"
        "try:\n    model[0](torch.ones(1, 2)) @ torch.ones(2, 2)\n"
        "except RuntimeError:\n    import sys; sys.excepthook(*sys.exc_info())\n"
    )
    assert "Cast it with .float()" in warm_python(script).stderr.partition("RuntimeError: ")[2]


def test_a_generator_keeps_its_own_casts_between_steps_and_the_script_keeps_its():
    class Streams(nn.Linear):
        def stream(self, x):
            with amp.disable_casts():
                yield self(x)
                yield self(x)
            yield self(x)

    model, x = wrap(Streams(4, 4), "O1"), batch()
    exact, rounded = F.linear(x, model.weight, model.bias), model(x)
    for got, expected in zip(model.stream(x), (exact, exact, rounded), strict=True):
        assert torch.equal(got, expected) and torch.equal(model(x), rounded)
    assert not torch.equal(exact, rounded)


def test_an_object_that_shares_a_mixin_with_the_model_is_not_affected():
    class Named:
        def name(self):
            return type(self).__name__

    class Config(Named, dict):
        __getattr__ = dict.__getitem__

    model = wrap(type("Net", (Named, nn.Linear), {})(4, 4), "O1")
    assert (Config().name(), model.name()) == ("Config", "Net")
