"""``protect``: what it repairs in the user's own autocast, and what it must leave bit for bit."""

import functools
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import apex_compat
from apex_compat import amp
from tests import torchscript
from tests.scope.test_repair import OPS
from tests.scope.test_replay import LEAVES, RECOMPUTERS, Drawn, Recompute
from tests.training import Runs, batch, flat_grads, mlp, wrap

pytestmark = pytest.mark.filterwarnings("ignore:apex_compat", "ignore:.*is deprecated")


@pytest.fixture
def protected():
    with apex_compat.protect():
        yield


def half(device="cpu", enabled=True):
    return torch.autocast(device, torch.float16, enabled)


def is_watched():
    return torch.overrides.has_torch_function((torch.empty(0),))


def steps(model, x, count=3, autocast=half):
    results = []
    for _ in range(count):
        model.zero_grad()
        with autocast(x.device.type):
            out = model(x)
        out.float().square().sum().backward()
        results.append((out.detach(), flat_grads(model.parameters())))
    return results


@pytest.mark.parametrize("op", OPS)
def test_an_op_that_refuses_matches_fp32_on_every_call(op, device, protected):
    model = Runs(OPS[op]).to(device)
    expected = model(batch(device))
    for _ in range(3):
        with half(device):
            got = model(batch(device))
        assert_close(got.float(), expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("outer", RECOMPUTERS)
@pytest.mark.parametrize("inner", RECOMPUTERS)
def test_recomputation_changes_no_bit_of_any_gradient(outer, inner, device, protected):
    results = []
    for recompute in (True, False):
        model = Drawn([(outer, [*LEAVES, (inner, LEAVES)])]).to(device)
        model.recompute = recompute
        results.append(steps(model, batch(device)))
    assert_close(*results, atol=0, rtol=0)


class Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad.float() @ weight.T, x.float().T @ grad.float()


class InFloat(torch.autograd.Function):
    """Turns autocast off in forward, and counts on its being off in backward."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.function, ctx.x = function, x
        with half(x.device.type, enabled=False):
            return function(x.float()).half()

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().float().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(grad.float())
        return x.grad, None


class Careful(Recompute):
    """Restores autocast by itself, and runs its inner backward pass under it."""

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), half(x.device.type):
            ctx.function(x).backward(grad)
        return None, x.grad


def island(layer, h):
    with half(h.device.type, enabled=False):
        return layer(h.float())


HEALTHY = {
    "a derivative in fp32": lambda m, h: Derivative.apply(h, m.other.weight),
    "a module in an fp32 Function": lambda m, h: InFloat.apply(h, m.other),
    "bare ops in an fp32 Function": lambda m, h: InFloat.apply(h, lambda x: x @ m.other.weight),
    "a checkpoint that restores autocast": lambda m, h: Careful.apply(
        lambda x: island(m.other, x), h
    ),
    "a module in and out of an island": lambda m, h: checkpoint(
        lambda x: island(m.other, m.other(x)), h, use_reentrant=False
    ),
    "ops that apex widened": lambda m, h: m.other(h.exp().cumsum(0).softmax(1)) ** 2,
    "dropout": lambda m, h: checkpoint(F.dropout, m.other(h), use_reentrant=True),
}


def healthy(name, device):
    torch.manual_seed(0)
    model = Runs(None)
    model.other, model.function = nn.Linear(4, 4), functools.partial(HEALTHY[name], model)
    return model.to(device)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_keeps_its_bits(name, device):
    expected = steps(healthy(name, device), batch(device))
    with apex_compat.protect():
        got = steps(healthy(name, device), batch(device))
    assert_close(got, expected, atol=0, rtol=0)
    assert amp.report().repairs == ()


def test_a_backward_pass_inside_the_block_keeps_its_autocast():
    def run():
        with half():
            return steps(healthy("a derivative in fp32", "cpu"), batch())

    expected = run()
    with apex_compat.protect():
        assert_close(run(), expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("what", ["model", "step", "in place", "graph break"])
def test_compiled_code_gets_the_same_graphs_once(what):
    def run():
        torch.compiler.reset()
        graphs, model = [], mlp()

        def backend(graph, inputs):
            graphs.append([str(n.target) for n in graph.graph.nodes if n.op == "call_function"])
            return graph

        def step(x):
            with half():
                out = model(x)
                if what == "graph break":
                    torch._dynamo.graph_break()
                return out.exp()

        if what == "in place":
            model[0].compile(backend=backend)
        whole = {"backend": backend, "fullgraph": what != "graph break"}
        net = {"model": lambda: torch.compile(model, **whole), "in place": lambda: model}.get(
            what, lambda: torch.compile(step, **whole)
        )()
        results = []
        for _ in range(3):
            with half():
                results.append(net(batch()))
        return results, graphs

    expected, graphs = run()
    with apex_compat.protect():
        got, got_graphs = run()
    assert_close(got, expected, atol=0, rtol=0)
    assert got_graphs == graphs


def test_torchscript_still_compiles_an_autocast_block(protected):
    def product(x):
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            return x @ x.t()

    product(batch())
    assert_close(
        torchscript.script(product)(batch()).float(), batch() @ batch().T, atol=0.05, rtol=0
    )


def test_only_first_calls_and_modules_that_need_it_are_watched(protected):
    seen = []
    look = Runs(lambda h: seen.append(is_watched()) or h)
    model = nn.Sequential(look, Runs(OPS["lerp"]))
    steps(model, batch())
    steps(model.eval(), batch(), count=2)
    assert seen == [True, False, False, True, False]
    assert [repair.module for repair in amp.report().repairs] == ["Sequential.1 (Runs)"]


def test_a_first_autocast_block_inside_fx_tracing_loses_no_patch(protected):
    class Traced(nn.Module):
        def forward(self, x):
            with half():
                return x + 1

    torch.fx.symbolic_trace(Traced())
    steps(nn.Sequential(Runs(OPS["lerp"])), batch())
    assert [repair.module for repair in amp.report().repairs] == ["Sequential.0 (Runs)"]


def test_a_second_model_on_the_same_line_is_watched_too(protected):
    for model in (mlp(), Runs(OPS["lerp"])):
        out, _ = steps(model, batch())[-1]
    assert_close(out, OPS["lerp"](batch()), atol=5e-3, rtol=0)


def test_a_block_that_never_ends_is_not_watched_for_good(protected):
    model, seen = mlp(), []
    with half():
        for _ in range(4):
            model(batch()).float().sum().backward()
            seen.append(is_watched())
    assert (seen, is_watched()) == ([True, True, False, False], False)


def test_the_decorator_form_and_the_old_spelling(protected):
    @torch.cpu.amp.autocast(dtype=torch.float16)
    def product(x):
        return torch.lerp(x @ torch.eye(4), x, 0.5)

    for _ in range(2):
        assert_close(product(batch()), batch(), atol=5e-3, rtol=0)
    assert __file__ in amp.report().repairs[0].module


@pytest.mark.gpu
def test_data_parallels_threads_are_served_and_settle(protected):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    seen = []

    class Reversible(nn.Linear):
        def forward(self, x):
            seen.append(is_watched())
            return Recompute.apply(lambda h: F.linear(h, self.weight), super().forward(x))

    torch.manual_seed(0)
    mixes = Runs(lambda h: torch.lerp(h, h.float() * 2, 0.5))
    model = nn.Sequential(Reversible(4, 4), mixes).cuda()
    expected = steps(model, batch("cuda"), 1, lambda device: half(device, enabled=False))[0][1]
    got = steps(nn.DataParallel(model), batch("cuda"))[-1][1]
    assert_close(got, expected, atol=2e-2, rtol=1e-2)
    assert seen[-2:] == [False, False]


def test_a_late_branch_gets_advice_and_is_repaired_from_then_on(protected):
    model, errors = Runs(lambda h: h), []
    for step in range(4):
        model.function = OPS["lerp"] if step > 1 else model.function
        try:
            steps(model, batch(), count=1)
        except RuntimeError as error:
            errors.append(str(error))
    assert len(errors) == 1
    assert "APEX_COMPAT_REPAIR=always" in errors[0] and "keep_fp32" not in errors[0]


def test_it_can_be_undone_and_nested():
    before = [dict(vars(cls)) for cls in (torch.autocast, nn.Module, torch.enable_grad)]
    first = apex_compat.protect()
    with apex_compat.protect():
        pass
    steps(Runs(OPS["lerp"]), batch())
    first.undo()
    assert [dict(vars(cls)) for cls in (torch.autocast, nn.Module, torch.enable_grad)] == before
    with pytest.raises(RuntimeError, match="dtype"):
        steps(Runs(OPS["lerp"]), batch())


def test_it_leaves_nothing_in_what_the_script_saves(protected):
    model, file = mlp(), io.BytesIO()
    steps(model, batch())
    pickle.dump(model, file)
    assert b"apex_compat" not in file.getvalue()


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_an_initialized_model_under_the_users_autocast(level, protected):
    model = wrap(Runs(OPS["lerp"]), level)
    assert_close(steps(model, batch())[-1][0], OPS["lerp"](batch()), atol=5e-3, rtol=0)


def test_a_checkpoint_that_restores_autocast_itself_keeps_its_weight_cache():
    class Checkpoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return twice(x)

        @staticmethod
        def backward(ctx, grad):
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad(), half():
                y = twice(x)
            y.backward(grad)
            return x.grad

    def twice(x):
        return model(model(x).tanh())

    model = Runs(lambda h: h)
    nn.init.normal_(model.weight)
    outer = Runs(Checkpoint.apply)
    outer.inner = model
    expected = steps(outer, batch())
    with apex_compat.protect():
        assert_close(steps(outer, batch()), expected, atol=0, rtol=0)


def test_the_first_call_in_eval_mode_is_watched_from_a_line_that_has_settled(protected):
    model = Runs(lambda h: h if model.training else h.masked_fill(h < 9, -1e9))
    for training in (True, True, True, False):
        with half():
            out = model.train(training)(batch())
    assert out.eq(-1e9).all()


def test_one_protection_can_be_entered_again():
    protection, model = apex_compat.protect(), Runs(OPS["lerp"])
    for _ in range(2):
        with protection, half():
            assert model(batch()).dtype == torch.float32
